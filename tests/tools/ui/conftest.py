import pytest

from ithaca.engine.cluster import commands
from tests.tools.ui.helpers import Api


class FakeSlurm:
    def __init__(self):
        self.queue, self.commands = "", []

    def __call__(self, *command):
        if command[0] != "squeue":
            self.commands.append(" ".join(command))
        return self.queue


@pytest.fixture
def slurm(monkeypatch):
    monkeypatch.setattr(commands, "call", fake := FakeSlurm())
    monkeypatch.setattr("ithaca.tools.ui.background.EVERY_S", 0)
    monkeypatch.setattr("ithaca.tools.ui.background.WAIT_S", 60)
    return fake


@pytest.fixture
def api(tmp_path, monkeypatch, slurm):
    monkeypatch.chdir(tmp_path)
    return Api(tmp_path / "runs")
