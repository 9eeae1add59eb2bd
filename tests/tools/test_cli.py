import subprocess
import sys
from importlib.metadata import version

import pytest

from ithaca.parallel_state.errors import Failure
from ithaca.tools import cli


def ithaca(*arguments):
    """Its result, and the packages that it imported."""
    command = [sys.executable, "-X", "importtime", "-m", "ithaca.tools", *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    lines = result.stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines if line.startswith("import time:")}
    assert "typer" in imported
    return result, [line for line in lines if not line.startswith("import time:")], imported


def exit_code(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["ithaca", *arguments])
    with pytest.raises(SystemExit) as stop:
        cli.main()
    return stop.value.code


def test_help_lists_every_verb_and_imports_nothing_heavy():
    result, _, imported = ithaca("--help")
    verbs = {"train", "verify", "eval", "plan", "submit", "prepare", "export", "checkpoints", "samples", "doctor", "ui"}
    assert result.returncode == 0
    assert verbs | {"generate"} <= set(result.stdout.split())
    assert not imported & {"torch", "pydantic", "numpy"}


def test_a_bad_layout_is_refused_in_one_line_before_torch_is_imported():
    result, errors, imported = ithaca("train", "tiny", "--nproc", "3", "parallel.sp=2")
    assert result.returncode == 2
    assert len(errors) == 1
    assert errors[0].startswith("error: parallel.sp=2 needs a multiple of 2 ranks")
    assert "torch" not in imported


def test_version(monkeypatch, capsys):
    assert exit_code(monkeypatch, "--version") == 0
    assert capsys.readouterr().out == f"ithaca {version('ithaca')}\n"


def test_a_failure_is_one_line_and_exit_code_1(monkeypatch, capsys):
    def train(source, overrides, nproc):
        raise Failure(f"[bold]{source} {overrides} {nproc}")

    monkeypatch.setattr("ithaca.tools.train.train", train)
    assert exit_code(monkeypatch, "train", "a.yaml", "x=1", "--nproc=2", "y=-1") == 1
    assert capsys.readouterr().err == "error: [bold]a.yaml ['x=1', 'y=-1'] 2\n"


def test_what_every_rank_refuses_is_shown_by_rank_0_alone(monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr("signal.sigtimedwait", lambda *_: "torchrun's SIGTERM")
    monkeypatch.setattr("signal.pthread_sigmask", lambda *_: set())
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        assert exit_code(monkeypatch, "train", "tiny", "train.stepz=1") == 2
    assert capsys.readouterr().err.count("error:") == 1
