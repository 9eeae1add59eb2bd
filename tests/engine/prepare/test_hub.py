"""Data sets by name, from a stand-in for the hub on loopback. The clients read its address when they are imported."""

import gzip
import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from ithaca.engine.prepare import hub_datasets as hub
from tests.engine.data.helpers import opened
from tests.engine.data.test_records import as_parquet

from .conftest import TEXTS, jsonl
from .test_conversion import expected, written

COMMIT = "a" * 40
CARD = """---
configs:
- config_name: en
  data_files: [{split: train, path: en/train-*}, {split: test, path: en/test-*}]
- config_name: el
  data_files: el/*
---
"""
CHATS = "".join(json.dumps({"instruction": "?", "output": "!" * n}) + "\n" for n in range(1, 9)).encode()
REPOSITORIES = {
    "org/web": {
        "README.md": CARD.encode(),
        "en/train-0.parquet": as_parquet([{"text": text} for text in TEXTS[:50]]),
        "en/train-1.parquet": as_parquet([{"text": text} for text in TEXTS[50:60]]),
        "en/test-0.parquet": as_parquet([{"text": text} for text in TEXTS[60:70]]),
        "el/0.parquet": as_parquet([{"text": text} for text in TEXTS[70:80]]),
    },
    "org/bare": {"train.jsonl.gz": gzip.compress(jsonl(TEXTS[:9])), "test.jsonl.gz": gzip.compress(jsonl(TEXTS[9:]))},
    "org/chat": {"train.jsonl": CHATS},
    "org/flaky": {"train.jsonl": jsonl(TEXTS)},
}
CLIENT = """
import json, sys
def only_loopback(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        print("reached for", arguments[0])
        raise PermissionError
sys.addaudithook(only_loopback)
from ithaca.tools import cli
for words in json.loads(sys.argv[1]):
    sys.argv = ["ithaca", "prepare", "--tokenizer=tok", "--workers=1", *words.split()]
    try:
        cli.main()
    except SystemExit as stop:
        print(f"exit={stop.code}", flush=True)
print("torch" in sys.modules)
"""


class FakeHub(BaseHTTPRequestHandler):
    def do_GET(self):
        address = urlsplit(self.path)
        name, action, path = re.match(
            r"(?:/api)?/datasets/(org/\w+)/?([\w-]*)/?\w*/?(.*)", unquote(address.path)
        ).groups()
        if (files := REPOSITORIES.get(name)) is None:
            return self.answer(404, error="RepoNotFound")
        entries = {folder: {"type": "directory"} for file in files if (folder := os.path.dirname(file))}
        entries |= {file: {"type": "file", "size": len(content)} for file, content in files.items()}
        entries = {file: entry | {"path": file, "oid": COMMIT} for file, entry in entries.items()}
        if path and path not in entries:
            return self.answer(404, error="EntryNotFound")
        if action == "resolve":
            part = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            if name == "org/flaky":
                return self.answer(403)
            return (
                self.answer(206, files[path][int(part[1]) : int(part[2]) + 1])
                if part
                else self.answer(200, files[path])
            )
        if action == "tree":
            deep = "recursive=true" in address.query.lower()
            body = [
                e for file, e in entries.items() if file.startswith(path) and (deep or os.path.dirname(file) == path)
            ]
        elif action == "paths-info":
            asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
            body = [entry for file, entry in entries.items() if re.search(f'[="]{re.escape(file)}([&"]|$)', asked)]
        else:
            body = {"id": name, "sha": COMMIT}
        self.answer(200, json.dumps(body).encode())

    do_HEAD = do_POST = do_GET

    def answer(self, status, body=b"", error=""):
        self.send_response(status)
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest(), "X-Error-Code": error}
        for header, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(header, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def environment(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), FakeHub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        own = {name: value for name, value in os.environ.items() if not re.match("HF_|.*_proxy", name, re.IGNORECASE)}
        endpoint = f"http://127.0.0.1:{server.server_port}"
        yield own | {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_DISABLE_TELEMETRY": "1"}
        server.shutdown()


def test_data_sets_by_name(tokenizer, environment):
    runs = {
        "org/web --subset=en --output=en --shard=0/2": (0, "documents"),
        "org/web --subset=en --output=en --shard=1/2": (0, "All shards of en: 60 documents"),
        "org/web --subset=en --shard=1/2 --output=en": (0, "org/web is read as the first shard found it"),
        f"hf://datasets/org/web@{COMMIT} --subset=en --split=test --output=test": (0, "10 documents"),
        "org/bare --output=bare": (0, "9 documents"),
        "org/bare --output=bare --workers=2": (0, "skipped"),
        "org/web --output=x": (2, "['en', 'el']"),
        "org/web --subset=el --split=test --output=x": (2, "no split 'test', only train"),
        "org/none --output=x": (2, "org/none is no file or folder here, and cannot be read from the hub"),
        "org/flaky --skip-broken --output=x": (1, "Cannot download"),
    }
    command = [sys.executable, "-u", "-c", CLIENT, json.dumps([*runs])]
    log = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
    results = re.findall(r"(.*?)exit=(\d)", log, re.DOTALL)
    assert [int(code) for _, code in results] == [code for code, _ in runs.values()], log
    assert all(words in output for (output, _), (_, words) in zip(results, runs.values(), strict=True)), log
    assert log.endswith("False\n") and "reached for" not in log
    assert written("en-00000-of-00002", "en-00001-of-00002", "test") == expected(tokenizer, TEXTS[:70])
    assert written("bare") == expected(tokenizer, TEXTS[:9])
    assert not any(name.startswith(("x", ".x")) for name in os.listdir())


@pytest.mark.slow
def test_conversations_by_name(tokenizer, environment):
    runs = [f"org/chat --tokenizer=bytes --output=chat --shard={index}/2" for index in range(2)]
    log = subprocess.run(
        [sys.executable, "-c", CLIENT, json.dumps(runs)], env=environment, capture_output=True, text=True
    )
    assert log.stdout.count("exit=0") == 2 and "reached for" not in log.stdout, log.stderr
    Path("chat.jsonl").write_bytes(CHATS)
    raw, made = (opened(source, tokenizer="bytes", seq_len=512) for source in ("chat.jsonl", "chat"))
    assert made[0].tokens.tolist() == raw[0].tokens.tolist() and made[0].learned.tolist() == raw[0].learned.tolist()
    assert [span.document for span in made.documents(0)] == [*range(1, 9)]


def test_a_commit_between_two_shards_changes_nothing(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    commits = iter("abcde")
    monkeypatch.setattr(hub, "_list_files", lambda *names: {next(commits): 1})
    monkeypatch.setattr(hub, "pinned", lambda name: f"{name}@{next(commits)}")
    for _ in range(2):
        assert hub.dataset_files("org/web", None, "train", shards_of="out/web") == {"a": 1}
        assert hub.pinned_tokenizer("org/model", shards_of="out/web") == "org/model@b"
    assert hub.dataset_files("org/web", None, "test", shards_of="out/web") == {"c": 1}
    assert hub.dataset_files("org/web", None, "train") == {"d": 1}
