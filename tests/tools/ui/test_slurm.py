"""The page's way through a real Slurm."""

import os

import pytest

from tests.local_cluster import local_cluster, obstacle, until
from tests.slow_writer import slow_writer_env
from tests.tools.ui.helpers import SMALL, TINY, Api


def test_a_job_is_submitted_stopped_with_a_save_resumed_and_cancelled(tmp_path, monkeypatch):
    if reason := obstacle():
        pytest.skip(reason)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ithaca.tools.ui.background.EVERY_S", 0.5)
    (tmp_path / "text.txt").write_text(" ".join(str(number**3) for number in range(2000)))
    with local_cluster() as cluster:
        for name in os.environ.keys() - cluster.env.keys():
            monkeypatch.delenv(name)
        gate = tmp_path / "gate"  # it holds the save, or the job might be gone before it is seen to be stopping
        gate.touch()
        for name, value in (cluster.env | slow_writer_env(tmp_path, gate=gate)).items():
            monkeypatch.setenv(name, value)
        api = Api(tmp_path / "runs")

        def shown():
            return api.get("run", name="a run")

        choices = TINY | {"data": "text.txt", "overrides": f"{SMALL} train.steps=1M checkpoint.every=1M"}
        cluster.run("scontrol", "update", "PartitionName=test", "State=DOWN")  # or the job may outrun the first look
        api.launch(choices | {"name": "a run"}, "slurm")
        assert shown()["state"] == "queued"
        cluster.run("scontrol", "update", "PartitionName=test", "State=UP")
        job = cluster.run("squeue", "-ho%i")
        until(lambda: shown()["state"] == "running" and shown()["step"], shown)
        api.post("stop", name="a run")
        assert shown()["state"] == "stopping"
        gate.unlink()
        until(lambda: shown()["state"] != "stopping", shown)
        run = shown()
        assert run["state"] == "paused" and [each["step"] for each in run["checkpoints"]] == [run["step"]]
        assert "Saved and stopped" in run["log"] and run["resume"]["where"] == "slurm"
        assert cluster.show(job, "State") == "FAILED" and not cluster.run("squeue", "-h")

        refused = api.post("resume", 400, name="a run", where="slurm", overrides="slurm.partition=nowhere")
        assert "nowhere" in refused["error"] and shown()["state"] == "paused"
        cluster.run("scontrol", "update", "PartitionName=test", "State=DOWN")
        api.post("resume", name="a run", where="slurm")
        api = Api(tmp_path / "runs")  # another server finds it
        until(lambda: shown()["state"] == "queued", shown, 30)
        api.post("stop", name="a run")
        assert shown()["state"] == "paused" and not cluster.run("squeue", "-h")
