import json
import math
import os
import random
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager

from starlette.testclient import TestClient

from ithaca.engine.config.dump import dump_config
from ithaca.engine.config.load import load_config
from ithaca.engine.watch.metrics_file import MetricsFile
from ithaca.tools.ui.server import make_app

TOKEN = "the-token"
TINY = {"preset": "tiny", "seq_len": "32", "hardware": "cpu", "ranks": 1}
SMALL = "model.hidden_size=32 model.intermediate_size=64 train.global_batch=2 train.dtype=fp32"
OWN_MODEL = {
    "model_type": "llama",
    "vocab_size": 257,
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
}
# Every name but loopback's fails, so the browser reaches nothing else.
BROWSER_FLAGS = [
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-sync",
    "--no-pings",
    "--no-proxy-server",
    "--disable-gpu",
]


class Api:
    """A server on a folder, without a socket."""

    def __init__(self, root):
        self.root = root
        self.client = TestClient(make_app(root, TOKEN), base_url="http://127.0.0.1:8765")

    def get(self, route, status=200, **query):
        return self._checked(self.client.get(f"/api/{route}", params=query | {"token": TOKEN}), status)

    def post(self, route, status=200, **body):
        return self._checked(self.client.post(f"/api/{route}", params={"token": TOKEN}, json=body), status)

    def plan(self, choices):
        """The plan of a config that has no stages."""
        answer = self.post("plan", choices=choices)
        return answer["stages"][0] | answer | {"notes": answer["notes"] + answer["stages"][0].get("notes", [])}

    def launch(self, choices, where="local", status=200):
        digest = self.post("plan", choices=choices)["digest"]
        return self.post("launch", status, choices=choices, digest=digest, where=where)

    def state(self, name):
        return self.get("run", name=name)["state"]

    @staticmethod
    def _checked(response, status):
        assert response.status_code == status, response.text
        return response.json()


def lines(steps, **values):
    return "".join(json.dumps({"step": step, "loss": 1 + 1 / step} | values) + "\n" for step in steps)


def write_lock(run, age_s=0, **record):
    (run / ".lock").mkdir(exist_ok=True)
    (run / ".lock/1").write_text(json.dumps({"name": "process 1 on n1", "place": "another node"} | record))
    os.utime(run / ".lock/1", (time.time() - age_s,) * 2)


def make_run(path, done=0, steps=10, saved=None, overrides=()):
    path.mkdir(parents=True, exist_ok=True)
    (path / "config.yaml").write_text(dump_config(load_config("tiny", [f"train.steps={steps}", *overrides])))
    (path / "metrics.jsonl").write_text(lines(range(1, done + 1)))
    if saved := done if saved is None else saved:
        (path / f"checkpoints/step-{saved:06d}").mkdir(parents=True)
    return path


def by_layer(step, layers=100):
    """A step's statistics, in which layer 61's gradient is eight times the others'."""
    rng, places = random.Random(step), ["embedding", *map(str, range(layers)), "head"]
    row = {f"layers/grad_norm/{at}": rng.uniform(1, 1.2) * step**-0.3 * (8 if at == "61" else 1) for at in places}
    row |= {f"layers/update_norm/{at}": rng.uniform(1, 1.2) / 1000 for at in places}
    row |= {f"layers/activation_max/{at}": rng.uniform(1, 1.2) * (at + 1) for at in range(layers)}
    return row | {"train_loss/web": 2 + 9 / step**0.5, "train_loss/code": 1 + 9 / step**0.5}


def overflowed(step):
    """A skipped step, in which layer 37 overflowed."""
    row = {key: value for key, value in by_layer(step).items() if "update_norm" not in key}
    row |= {key: math.nan for key in row if "grad_norm" in key} | {"train_loss/code": math.nan}
    row |= {f"layers/activation_max/{at}": math.nan if at > 37 else math.inf for at in range(37, 100)}
    return row | {"loss": math.nan, "skipped": True}


def write_rows(run, rows):
    file = MetricsFile(run, 10**9)
    for step, row in sorted(rows.items()):
        file.append({"step": step, "loss": 2 + 1 / step} | row)


def find_browser():
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@contextmanager
def server(folder, cwd=None, port=0):
    """`ithaca ui`, and the address that it printed."""
    command = [sys.executable, "-m", "ithaca.tools", "ui", str(folder), "--port", str(port)]
    with subprocess.Popen(command, cwd=cwd, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            yield process, process.stdout.readline().strip()
        finally:
            process.kill()
