"""Supervisors as threads, on two "nodes" of which rank 0 has the second."""

import os
import shutil
import signal
import socket
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from ithaca.engine.config.load import load_config
from ithaca.engine.job import meeting
from ithaca.engine.job.coordinator import Coordinator
from ithaca.engine.job.invitation import Invitation, invitations, posted
from ithaca.engine.job.meeting import Meeting
from ithaca.engine.job.placement import Placement
from ithaca.engine.job.wire import listen
from ithaca.parallel_state.errors import Failure, Refusal
from tests.local_cluster import until

JOB = "77.0.3"


@pytest.fixture(autouse=True)
def step(tmp_path, monkeypatch):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text('#!/bin/sh\necho "$*" >> "$0.calls"\necho "NodeName=$3 NodeAddr=127.0.0.${3#n}"\n')
    scontrol.chmod(0o755)
    env = {"PATH": tmp_path, "SLURM_JOB_ID": 77, "SLURM_STEP_ID": 3, "SLURMD_NODENAME": "n2"}
    for name, value in (env | {"SLURM_STEP_NODELIST": "n[1-2]"}).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def arrive():
    """Starts one rank's supervisor, and gives the future of its store's address."""
    with ExitStack() as held, ThreadPoolExecutor(4) as pool:

        def start(rank, *overrides, world_size=2, launcher="srun", limit_s=60):
            limits = [f"run.timeout_s={limit_s}", f"run.long_timeout_s={limit_s}"]
            config = load_config("tiny", ["run.dir=runs/a", *limits, *overrides])
            place = Placement(rank=rank, world_size=world_size, local_rank=0, local_world_size=1, launcher=launcher)
            own = Meeting(config.run, config.eval.dir, place, held)
            return pool.submit(own.attend if rank else own.host)

        yield start


def met_at(*futures):
    (store,) = {future.result() for future in futures}
    return store.host


def test_all_find_rank_0_with_one_request_to_slurm_and_leave_no_trace(arrive, tmp_path):
    assert met_at(*(arrive(rank, world_size=3) for rank in (2, 1, 0))) == "127.0.0.2"
    assert (tmp_path / "scontrol.calls").read_text() == "show node n2\n"
    assert sorted(os.listdir(tmp_path)) == ["scontrol", "scontrol.calls"]


def test_a_master_addr_that_is_not_rank_0s_does_no_harm(arrive, monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.9")
    assert met_at(arrive(0), arrive(1)) == "127.0.0.2"


def test_what_an_earlier_start_left_is_not_believed(arrive, tmp_path):
    """Its port now belongs to another job's hub."""
    other_job = Coordinator(listener := listen("127.0.0.1", 0), "another secret")
    stale = Invitation(address="127.0.0.1", port=listener.getsockname()[1], secret="an old secret")
    with posted(stale, JOB, [tmp_path / "runs/a"]):
        early = arrive(1)
        until(lambda: other_job.admit() or other_job._strangers)
        until(lambda: other_job.admit() or not other_job._strangers)
        assert other_job.greetings == [] and not early.done()
        other_job.close()
        assert met_at(arrive(0), early) == "127.0.0.2"


@pytest.mark.parametrize("name", ["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"])
def test_the_ranks_of_another_job_step_or_start_do_not_join(arrive, monkeypatch, name):
    first = arrive(0, limit_s=0.3)
    monkeypatch.setenv(name, "1")
    with pytest.raises(Failure, match=r"rank 1 did not find rank 0 .* no address in .*runs/a"):
        arrive(1, limit_s=0.3).result()
    with pytest.raises(Failure, match="rank 1 did not reach rank 0"):
        first.result()


def test_a_signal_ends_the_wait_for_rank_0(monkeypatch):
    monkeypatch.setattr(meeting, "AFTER_A_SIGNAL_S", 0)
    place = Placement(rank=1, world_size=2, local_rank=0, local_world_size=1, launcher="srun")
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    signal.pthread_kill(threading.get_ident(), signal.SIGINT)
    try:
        with pytest.raises(Failure, match="did not find rank 0"):
            Meeting(load_config("tiny", []).run, None, place, ExitStack()).attend()
    finally:
        signal.sigwait([signal.SIGINT])
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def test_any_folder_that_all_share_will_do_and_having_none_to_write_to_is_refused(arrive, tmp_path, monkeypatch):
    assert met_at(arrive(0, "run.dir=disk-0"), arrive(1, "run.dir=disk-1")) == "127.0.0.2"
    monkeypatch.chdir("/proc")
    with pytest.raises(Refusal, match=r"run.dir=/proc/runs/a cannot be used"):
        arrive(0).result()
    scores = f"eval.dir={tmp_path}/scores"
    assert met_at(arrive(0, scores), arrive(1, scores)) == "127.0.0.2"


def test_nodes_that_share_no_folder_meet_by_a_secret_of_their_own(arrive, monkeypatch):
    monkeypatch.setenv("ITHACA_SECRET", "sixteen or more letters")
    with pytest.raises(Refusal, match=r"ITHACA_SECRET needs .* MASTER_ADDR"):
        arrive(0)
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.3", 0))
        env = {"MASTER_ADDR": "127.0.0.3", "MASTER_PORT": holder.getsockname()[1] - 1}
        for name, value in (env | {"TORCHELASTIC_USE_AGENT_STORE": True}).items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.chdir("/proc")  # nothing can be written here
        assert met_at(*(arrive(rank, launcher="torchrun") for rank in range(2))) == "127.0.0.3"


def test_only_its_user_can_read_an_invitation_or_plant_one(tmp_path):
    invitation = Invitation(address="n2", port=9, secret="secret")
    with posted(invitation, JOB, [tmp_path]):
        (file,) = tmp_path.glob(".ithaca-job-*")
        assert stat.S_IMODE(file.stat().st_mode) == 0o600
        for suffix, content in {"empty": b"", "torn": file.read_bytes()[:-9], "list": b"[]", "bytes": b"\xff"}.items():
            file.with_name(file.name + suffix).write_bytes(content)
        os.mkfifo(f"{file}pipe")
        if os.geteuid() == 0:
            os.chown(shutil.copy(file, f"{file}planted"), 12345, 12345)
        assert list(invitations(JOB, [tmp_path])) == [invitation]
