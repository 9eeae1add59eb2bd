import json
from pathlib import Path

from ithaca.engine.config.load import load_config
from ithaca.engine.watch.watcher import Watcher


def config_in(folder, *overrides):
    return load_config("tiny", [f"run.dir={folder}", "train.steps=25", *overrides])


def metrics(step, loss=2.5, **others):
    figures = {"grad_norm": 1.0, "lr": 1e-3, "tokens": 64 * step, "step_s": 2.0, "tokens_per_s": 1234.0}
    return {"step": step, "loss": loss, **figures, "peak_memory_bytes": 3 * 2**29, **others}


def train(config, done_steps, last_step, **others):
    with Watcher(config, done_steps) as watcher:
        for step in range(done_steps + 1, last_step + 1):
            watcher.record(metrics(step, **others))


def rows(path):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in Path(path).read_text("utf-8-sig").splitlines() if line]
