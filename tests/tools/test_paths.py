"""Every key and argument that names a local path refuses an address, and knows `~`."""

import os
import re
from pathlib import Path

import pytest

from ithaca.engine.config.dump import dump_config
from ithaca.engine.config.load import load_config
from ithaca.parallel_state.errors import Refusal
from ithaca.parallel_state.paths import local_path
from ithaca.tools.cli import app

KEYS = [
    *(
        "run.dir=@",
        "eval.dir=@",
        "eval.weights=@",
        "model.init=@",
        "checkpoint.rollback_to=@",
        "checkpoint.dir=@",
        "slurm.hardware=@",
    ),
    *("data.train=@", "data.valid=[a, {path: '@'}]", "data.tokenizer=@", "data.chat.template=@", "slurm.mounts=@"),
    "slurm.environment_file=@",
]
COMMANDS = {
    "export @ out": "RUN_OR_CHECKPOINT",
    "export run @": "OUT_DIR",
    "checkpoints @": "RUN_DIR",
    "doctor --output @": "--output",
    "ui @": "RUNS_DIR",
    "prepare a.txt --tokenizer bytes --output @": "--output",
    "prepare a.txt --tokenizer @ --output out": "--tokenizer",
    "prepare @ --tokenizer bytes --output out": "matches no file",
    "plan tiny --hardware @": "hardware",
    "plan tiny model.hf=@": "model.hf",
    "plan @": "neither a file",
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    monkeypatch.setattr("signal.signal", lambda *_: None)  # `prepare` sets both for its process


@pytest.mark.parametrize("override", KEYS)
def test_a_key_refuses_an_address_and_expands_the_home_folder(override, tmp_path):
    key, image = override.partition("=")[0], "slurm.container=docker://registry/image"
    with pytest.raises(Refusal, match=f"{key} takes a local path.*, and nosuch://bucket/x is an address. Give a path"):
        load_config("tiny", [image, override.replace("@", "nosuch://bucket/x")])
    assert f"{tmp_path}/home/x" in dump_config(load_config("tiny", [image, override.replace("@", "~/x")]))


@pytest.mark.parametrize("command", COMMANDS)
def test_an_argument_refuses_an_address(command):
    Path("a.txt").write_text("A ship.")
    with pytest.raises(Refusal, match=COMMANDS[command]) as refusal:
        app(command.replace("@", "nosuch://bucket/x").split())
    assert "nosuch://bucket/x" in str(refusal.value) and os.listdir() == ["a.txt"]


@pytest.mark.parametrize("path", ["a:b", "a:/b", "./s3://b", "runs/http://x", "/s3://b", "a~", "./~x"])
def test_a_path_that_only_resembles_an_address_stays(path):
    assert local_path(path, "run.dir") == path


@pytest.mark.parametrize("address", ["S3://b", "gs://b", "file:///b", "hf://a/b", "zip::s3://b", "git+ssh://b"])
def test_any_scheme_is_an_address(address):
    with pytest.raises(Refusal, match="is an address"):
        local_path(address, "run.dir")


def test_an_unknown_home_does_not_become_a_folder():
    with pytest.raises(Refusal, match=r"run\.dir: ~no-such-user is nobody's home"):
        load_config("tiny", ["run.dir=~no-such-user/x"])


def test_the_advice_leads_to_a_run_that_an_address_once_made():
    Path("s3:/b/r").mkdir(parents=True)
    Path("s3:/b/r/config.yaml").write_text("extends: tiny\nrun: {dir: 's3://b/r'}\n")
    with pytest.raises(Refusal) as refusal:
        load_config("./s3:/b/r/config.yaml")
    advised = re.search(r"write (\S+)$", str(refusal.value))[1]
    assert os.path.samefile(load_config("./s3:/b/r/config.yaml", [f"run.dir={advised}"]).run.dir, "s3:/b/r")


@pytest.mark.parametrize("key", ["run.dir", "eval.dir", "data.tokenizer", "data.chat.template"])
def test_a_key_that_cannot_use_a_bucket_refuses_one(key):
    with pytest.raises(Refusal, match=f"{key} takes a local path, and s3://b/x is an address"):
        load_config("tiny", [f"{key}=s3://b/x"])


@pytest.mark.parametrize("key", ["checkpoint.dir", "model.init", "data.train", "run.dir", "model.hf"])
@pytest.mark.parametrize("address", ["s3://id:hid/den@b/x", "s3://b/x?signature=hidden"])
def test_credentials_in_an_address_are_never_shown(key, address):
    with pytest.raises(Refusal) as refusal:
        load_config("tiny", [f"{key}={address}"])
    assert "hid" not in str(refusal.value)
