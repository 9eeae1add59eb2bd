import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from starlette.testclient import WebSocketDenialResponse

from ithaca.engine.watch.scores import write_scores
from ithaca.parallel_state.errors import Refusal
from ithaca.tools.ui import ui
from tests.tools.ui.helpers import TINY, TOKEN, lines, make_run

SECRET = "what-is-outside"


def test_every_route_needs_the_token(api):
    routes = api.client.app._app.routes
    assert {"/", "/main.js", "/plotly.js", "/api/launch"} <= {route.path for route in routes}
    for path in [*(route.path for route in routes), "/no-such-route"]:
        for query in ("", "?token=", f"?token={TOKEN[:-1]}", f"?token={TOKEN}x", "?token=é"):
            for method in ("GET", "POST"):
                assert api.client.request(method, path + query).status_code == 401
    with pytest.raises(WebSocketDenialResponse) as denial, api.client.websocket_connect("ws://127.0.0.1/"):
        pass
    assert denial.value.status_code == 401
    page = api.client.get(f"/?token={TOKEN}")
    assert page.status_code == 200 and "set-cookie" not in page.headers
    assert page.headers["content-security-policy"].startswith("default-src 'none'; script-src 'self' 'sha256-")
    assert page.headers["referrer-policy"] == "no-referrer"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "localhost:9000", "origin": "http://localhost:9000"}, 200),  # a tunnel from another port
        ({"host": "[::1]:9000"}, 200),
        ({"host": "example.test:8765"}, 403),
        ({"host": "127.0.0.1.example.test"}, 403),
        ({"origin": "http://example.test"}, 403),
        ({"origin": "http://127.0.0.1:8766"}, 403),  # another user's server on the same node
        ({"origin": "null"}, 403),
    ],
)
def test_other_hosts_and_origins_are_refused_even_with_the_token(api, headers, status):
    assert api.client.get(f"/api/runs?token={TOKEN}", headers=headers).status_code == status


def test_the_page_can_be_loaded_again(api):
    encodings = ("identity", "gzip", "gzip", "identity")
    pages = [api.client.get(f"/?token={TOKEN}", headers={"accept-encoding": encoding}) for encoding in encodings]
    assert len({page.text for page in pages}) == 1
    assert [page.headers.get("content-encoding", "identity") for page in pages] == list(encodings)


def test_requests_are_bounded_and_checked(api):
    def status(content):
        return api.client.post(f"/api/stop?token={TOKEN}", content=content).status_code

    large = json.dumps({"name": "x" * 2**17}).encode()
    assert status(large) == status(iter([large])) == 413
    assert {status(body) for body in ("", "7", "{}", '{"name": 7}', "[" * 30000, b"\xff", '{"name": "\\ud800"}')} == {
        400
    }


def test_nothing_outside_the_folder_is_read_or_written(api, tmp_path):
    outside = make_run(tmp_path / "outside", done=5)
    (outside / "secret").write_text(f"error: {SECRET}\n" + lines([77]))
    inside = make_run(api.root / "inside")
    (api.root / "link").symlink_to(outside)
    (inside / "ui").mkdir()
    (inside / ".lock").mkdir()
    (inside / "metrics.jsonl").unlink()
    for name in ("metrics.jsonl", "ui/train.log", ".lock/error.txt", ".lock/1"):
        (inside / name).symlink_to(outside / "secret")
    (inside / "checkpoints").symlink_to(outside / "checkpoints")
    write_scores(outside, 5, {"eval/task/acc": 0.5}, {})
    (inside / "scores").symlink_to(outside / "scores")
    before = sorted(outside.rglob("*"))

    assert [run["name"] for run in api.get("runs")["runs"]] == ["inside"]
    for name in ("../outside", str(outside), "link", "inside/../../outside", "..", "a\0b", "x" * 5000):
        for route in ("run", "curves"):
            assert "has no run" in api.get(route, 400, name=name)["error"]
        api.post("resume", 400, name=name, where="local")
        api.post("stop", 400, name=name)
        assert (
            api.post("launch", 400, choices=TINY | {"name": f"{name}/new"}, digest="", where="local")["field"] == "name"
        )
    shown = api.get("run", name="inside")
    assert (shown["step"], shown["log"], shown["error"], shown["checkpoints"]) == (0, "", "", [])
    assert api.get("curves", name="inside") == {}
    assert "leads out" in api.post("resume", 400, name="inside", where="local")["error"]
    assert "leads out" in api.post("stop", 400, name="inside")["error"]
    assert api.client.get(f"/%2e%2e/server.py?token={TOKEN}").status_code == 404
    assert sorted(outside.rglob("*")) == before


def test_a_pipe_in_place_of_a_file_does_not_hang_the_server(api):
    (api.root / "run").mkdir(parents=True)
    os.mkfifo(api.root / "run/metrics.jsonl")
    assert api.get("curves", name="run") == {} and api.get("run", name="run")["step"] == 0


def test_neither_overrides_nor_a_runs_config_reach_outside(api, tmp_path, monkeypatch):
    (project := tmp_path / "project/.hidden").mkdir(parents=True)
    monkeypatch.chdir(project.parent)
    files = ["../secret.yaml", ".hidden/secret.yaml", "secret.txt"]
    for file in files:
        Path(file).write_text(f"{SECRET}: 1")
    Path("link.yaml").symlink_to("../secret.yaml")
    for file in [*files, "link.yaml"]:
        for choices in ({"preset": "yaml", "file": file}, {"preset": file}, {"hardware": file}):
            assert SECRET not in api.post("plan", 400, choices=TINY | choices)["error"]
    run = make_run(api.root / "run", done=5)
    overrides = [
        *("slurm.hardware=../secret.yaml", "run.dir=elsewhere", "'run={dir: elsewhere}'", "checkpoint.dir=elsewhere"),
        *("eval.dir=elsewhere", "eval.task_dir=elsewhere", "slurm.directives=--output=log", "slurm.environment.A=b"),
        *("'stages=[{name: a, slurm.directives: [--output=log]}]'", "'stages=[{name: a, eval: {dir: elsewhere}}]'"),
        "'stages=[{name: a}]' stages.a.slurm.hardware=../secret.yaml",
    ]
    for override in overrides:
        planned = api.post("plan", 400, choices=TINY | {"overrides": override})
        resumed = api.post("resume", 400, name="run", where="local", overrides=override)
        assert "cannot be typed here" in planned["error"] and "cannot be typed here" in resumed["error"]
    assert SECRET not in api.post("plan", 400, choices=TINY | {"overrides": "extends=../secret.yaml"})["error"]
    for text in ("extends: ../../secret.yaml", "model: {hf: config.json}"):
        (run / "config.yaml").write_text(text)
        assert "no resolved config" in api.post("resume", 400, name="run", where="local")["error"]


def test_the_server_imports_no_torch(tmp_path):
    program = f"""
import sys
from tests.tools.ui.helpers import TINY, Api
Api({str(tmp_path)!r}).post("plan", choices=TINY)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_what_cannot_be_served_is_refused(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(Refusal, match="file is not a folder"):
        ui(tmp_path / "file", 0)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(Refusal, match=r"--port \d+ cannot be used"):
        ui(tmp_path, taken.getsockname()[1])
    monkeypatch.setitem(sys.modules, "plotly", None)
    with pytest.raises(Refusal, match=r'needs plotly.*pip install -e "\.\[ui\]"'):
        ui(tmp_path, 0)
