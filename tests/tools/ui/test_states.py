import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from ithaca.engine.checkpoint import holder
from ithaca.engine.checkpoint.lock import RunLock
from ithaca.engine.storage.checkpoints import LINK
from ithaca.engine.storage.locations import locate
from tests.local_cluster import until
from tests.tools.ui.helpers import TINY, make_run, write_lock


@pytest.fixture
def bystander():
    """A process that looks like a rank."""
    with subprocess.Popen(
        [sys.executable, "-c", "input()", "ithaca.engine.job.rank"], stdin=subprocess.PIPE
    ) as process:
        yield process
        process.kill()


def test_runs_of_the_command_line(api):
    for name, done, saved in (("finished", 10, 10), ("sweep/paused", 4, 4), ("unsaved", 6, 4), ("error", 6, 4)):
        (api.root / name).mkdir(parents=True)
        lock = RunLock(api.root / name)
        time.sleep(0.02)  # A file's time is coarser than the clock.
        make_run(api.root / name, done, saved=saved)
        lock.release()
    holder.note_error(str(api.root / "error"), "rank 1 failed:\nthe reason")
    write_lock(make_run(api.root / "elsewhere", 3))
    write_lock(make_run(api.root / "killed", 3), age_s=60)
    lock = RunLock(make_run(api.root / "here", 3), beat_s=10**6)
    holder.note_error(str(api.root / "here"), "a second job was refused")
    (api.root / "not a run").mkdir()
    assert {run["name"]: run["state"] for run in api.get("runs")["runs"]} == {
        "finished": "finished",
        "sweep/paused": "paused",
        "elsewhere": "running",
        "here": "running",
    } | dict.fromkeys(("unsaved", "error", "killed"), "failed")
    assert api.get("run", name="error")["error"] == "rank 1 failed:\nthe reason"
    assert "process 1 on n1" in api.get("run", name="killed")["error"]
    assert "is running" in api.post("resume", 400, name="here", where="local")["error"]
    assert "higher train.steps" in api.post("resume", 400, name="finished", where="local")["error"]
    assert "multiple of 2" in api.post("resume", 400, name="error", where="local", overrides="parallel.sp=2")["error"]
    os.utime(api.root / "here/.lock/error.txt", (1, 1))
    lock.release()
    assert api.state("here") == "paused"


def test_a_real_runs_checkpoints(api):
    shutil.copytree(Path(__file__).parents[2] / "engine/format_1/run", api.root / "run")
    (api.root / "run/checkpoints/step-000002").mkdir()
    run = api.get("run", name="run")
    assert (run["state"], run["step"], run["resume"]["ranks"]) == ("paused", 4, "2")
    assert [(each["step"], "problem" in each) for each in run["checkpoints"]] == [(2, True), (4, False)]


def test_only_the_runs_own_process_is_signalled(api, bystander):
    run = make_run(api.root / "run", 3)
    (run / ".lock").mkdir()
    own = holder.identity(bystander.pid, run / ".lock")
    write_lock(run, **own | {"started": "1"})  # the id has been given out again
    assert "failed already" in api.post("stop", 400, name="run")["error"]
    write_lock(run, **own | {"place": "another node"})
    assert "process 1 on n1, out of this server's reach" in api.post("stop", 400, name="run")["error"]
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        write_lock(run, **holder.identity(other.pid, run / ".lock"))
        assert "not started by `ithaca train`" in api.post("stop", 400, name="run")["error"]
    assert other.returncode == 0 and bystander.poll() is None

    write_lock(run, **own)
    (run / "checkpoints").rename(elsewhere := api.root.parent / "another disk")
    (run / "checkpoints").symlink_to(elsewhere)
    bystander.send_signal(signal.SIGSTOP)  # as if it were saving
    until(lambda: ") T" in Path(f"/proc/{bystander.pid}/stat").read_text())
    api.post("stop", name="run")
    assert api.state("run") == "stopping"
    bystander.send_signal(signal.SIGCONT)
    assert bystander.wait() == -signal.SIGTERM
    write_lock(run, released=True)
    assert api.state("run") == "stopped" and api.get("run", name="run")["saved_step"] is None


def test_jobs_of_slurm(api, slurm):
    run = make_run(api.root / "a|b", 3)
    (run / "slurm").mkdir()
    (script := run / "slurm/train-0123.sbatch").touch()
    os.utime(script, (1, 1))
    others = f"5|RUNNING|None|{run}/slurm/export-0123.sbatch\n6|RUNNING|None|/other/slurm/train-0123.sbatch\n"
    slurm.queue = f"{others}7|PENDING|Priority|{script}\n"
    assert api.get("run", name="a|b")["owner"] == "Slurm job 7, waiting (Priority)" and api.state("a|b") == "queued"
    slurm.queue = f"{others}7|RUNNING|None|{script}\n"
    assert api.state("a|b") == "starting"
    write_lock(run, name="process 1 on n1, Slurm job 7")
    assert api.state("a|b") == "running"
    (shutil.copytree(run, api.root / "copy") / "slurm/7.words").mkdir()
    api.post("stop", 400, name="copy")  # the job is the original's
    api.post("stop", name="a|b")
    assert slurm.commands == ["scontrol update JobId=7 Requeue=0", "scancel --signal=USR1 7"]
    assert api.state("a|b") == "stopping"

    place = holder.place_of(run / ".lock")
    write_lock(run, name="process 1 on n1, Slurm job 8", place=place, released=True, age_s=5)  # by a user's own script
    slurm.queue = f"{others}8|PENDING|BeginTime|/mine.sbatch\n"
    assert api.state("a|b") == "queued"
    shutil.copytree(run, api.root / "second copy")
    assert "paused already" in api.post("stop", 400, name="second copy")["error"]
    slurm.queue = f"{others}8|RUNNING|None|/mine.sbatch\n"  # it has gone on to other work
    assert "paused already" in api.post("stop", 400, name="a|b")["error"]
    start = "ithaca: job 8, today: start 1 on n1\n"
    (run / "slurm/8.log").write_text(f"{start}error: an old one\n{start}error: out of\nmemory\nsrun: error: n1\n")
    shown = api.get("run", name="a|b")
    assert (shown["state"], shown["error"], shown["resume"]["where"]) == ("failed", "out of\nmemory", "slurm")


def test_a_launch_that_fails_before_it_trains_shows_its_error(api, tmp_path):
    (tmp_path / "a corpus.txt").touch()
    api.launch(TINY | {"data": "'a corpus.txt'", "name": "run"})
    until(lambda: api.state("run") == "failed", lambda: api.get("run", name="run"))
    assert "a corpus.txt is empty" in api.get("run", name="run")["error"]
    assert "taken" in api.launch(TINY | {"name": "run"}, status=400)["error"]


def test_a_submission_that_crashes_leaves_the_name_free(api, monkeypatch):
    monkeypatch.setattr("ithaca.tools.ui.control.ITHACA", ["false"])
    api.launch(TINY | {"name": "run"}, "slurm", 500)
    assert not (api.root / "run").exists()


def test_checkpoints_in_a_bucket_are_listed(api, bucket):
    stored = Path(__file__).parents[2] / "engine/format_1/run/checkpoints/step-000004"
    for file in filter(Path.is_file, stored.rglob("*")):
        locate(f"{bucket}/run/step-000004/{file.relative_to(stored)}").write_bytes(file.read_bytes())
    (make_run(api.root / "run", 4, saved=0) / LINK).write_text(f"{bucket}/run\n")
    run = api.get("run", name="run")
    assert (run["state"], [(each["step"], each["ranks"]) for each in run["checkpoints"]]) == ("paused", [(4, 2)])


def test_a_job_that_extends_a_finished_run_is_starting_and_not_stopping(api, slurm):
    write_lock(run := make_run(api.root / "run", 10), age_s=60, released=True)
    (run / "slurm").mkdir()
    (script := run / "slurm/train-0123.sbatch").touch()
    slurm.queue = f"7|RUNNING|None|{script}\n"
    assert api.state("run") == "starting"


def test_a_run_that_fails_in_its_last_step_has_failed(api):
    write_lock(run := make_run(api.root / "run", 10), released=True, since=time.time() - 60)
    holder.note_error(str(run), "the loss has diverged")
    assert api.state("run") == "failed"
