import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from ithaca.models import hub
from ithaca.models.hub import locate
from ithaca.parallel_state.errors import Refusal

COMMIT = "a" * 40
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
INDEX = "model.safetensors.index.json"
FILES = ["config.json", "pytorch_model.bin", INDEX, *SHARDS]
WEIGHTS = ["model*.safetensors", INDEX]


class FakeHub(BaseHTTPRequestHandler):
    """One repository, in which each file holds its own name."""

    def do_GET(self):
        self.server.requests.append(self.path)
        if self.server.state == "silent":
            return self.server.released.wait()
        name = self.path.rpartition("/")[2]
        if "/resolve/" in self.path:
            body = name
        elif "/tree/" in self.path:
            body = json.dumps([{"type": "file", "path": file, "size": len(file), "oid": oid(file)} for file in FILES])
        else:
            body = json.dumps({"id": "org/model", "sha": COMMIT})
        self.send_response(200 if self.server.state == "up" else 401)
        headers = {"X-Repo-Commit": COMMIT, "ETag": oid(name), "Content-Length": len(body)}
        for header, value in (headers | {"X-Error-Code": self.server.state}).items():
            self.send_header(header, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode())

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


def oid(name):
    return hashlib.sha1(name.encode()).hexdigest()


@pytest.fixture
def server(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), FakeHub)
    server.state, server.requests, server.released = "up", [], threading.Event()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.released.set()
    server.shutdown()
    server.server_close()


def cache(tmp_path, names):
    """A snapshot without the repository's listing, as a download of single files leaves it."""
    repo = tmp_path / "cache" / "models--org--model"
    snapshot = repo / "snapshots" / COMMIT
    snapshot.mkdir(parents=True)
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(COMMIT)
    for name in names:
        (snapshot / name).write_text(name)
    return snapshot


def test_paths_never_reach_the_hub(server, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "config.json").touch()
    assert locate("~", [], "key") == locate(str(tmp_path / "config.json"), [], "key") == tmp_path
    for typo in "./model", "/no/model", "a/b/c", "model/", "~/model", "a/config.json", "", "a\0", "a" * 5000:
        with pytest.raises(Refusal, match=r"data\.tokenizer: there is no file or folder"):
            locate(typo, ["config.json"], "data.tokenizer")
    assert server.requests == []


def test_only_the_patterns_are_fetched_and_only_once(server):
    folder = locate("org/model", ["config.json"], "key")
    assert [file.name for file in folder.iterdir()] == ["config.json"]
    assert locate("org/model", WEIGHTS, "key") == folder
    assert {file.read_text() for file in folder.iterdir()} == {"config.json", INDEX, *SHARDS}
    server.requests.clear()
    assert locate("org/model", [*WEIGHTS, "optional.txt"], "key") == folder
    assert server.requests == []


@pytest.mark.parametrize("names", [["config.json"], [INDEX], [INDEX, SHARDS[0]], SHARDS])
def test_a_partial_snapshot_is_completed_or_refused(server, tmp_path, monkeypatch, names):
    snapshot = cache(tmp_path, names)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(Refusal, match="could not be fetched"):
        locate("org/model", WEIGHTS, "key")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert locate("org/model", WEIGHTS, "key") == snapshot
    assert all((snapshot / name).exists() for name in [INDEX, *SHARDS])


@pytest.mark.parametrize("names", [["model.safetensors"], [INDEX, *SHARDS]])
def test_whole_weights_in_the_cache_need_no_hub(server, tmp_path, names):
    snapshot = cache(tmp_path, names)
    assert locate("org/model", WEIGHTS, "key") == snapshot
    assert server.requests == []


def test_an_optional_file_is_done_without_when_offline(server, tmp_path, monkeypatch):
    snapshot = cache(tmp_path, ["tokenizer.json"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate("org/model", ["tokenizer.json", "special_tokens_map.json"], "key") == snapshot


@pytest.mark.parametrize(
    ("state", "words"), [("RepoNotFound", "no such repository"), ("GatedRepo", "gated"), ("silent", "timed out")]
)
def test_a_repository_out_of_reach_is_refused(server, monkeypatch, state, words):
    server.state = state
    if state == "silent":
        monkeypatch.setattr(hub, "HUB_TIMEOUT_S", 0.05)
    with pytest.raises(Refusal, match=rf"model\.hf: .*'org/model'.*{words}"):
        locate("org/model", ["config.json"], "model.hf")
