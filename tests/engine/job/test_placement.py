import os

import pytest
import torch

from ithaca.engine.job.placement import Placement, master_address, master_port, own_address
from ithaca.engine.job.rendezvous import choose_device, take_gpu
from ithaca.parallel_state.errors import Refusal

TORCHRUN = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"}
BATCH_SCRIPT = {"SLURM_JOB_ID": "77", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NTASKS": "10"}
SRUN = BATCH_SCRIPT | {
    "SLURM_PROCID": "7",
    "SLURM_LOCALID": "3",
    "SLURM_NODEID": "1",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "10",
    "SLURM_STEP_TASKS_PER_NODE": "4(x2),2",
    "SLURM_STEP_NODELIST": "r4-[09-11]",
}


def place(env):
    return Placement.from_environment(env)


def test_torchrun_wins_over_the_srun_that_started_it():
    expected = Placement(rank=5, world_size=8, local_rank=1, local_world_size=4, launcher="torchrun")
    assert place(TORCHRUN) == place(SRUN | TORCHRUN) == expected


def test_srun_gives_the_place_on_uneven_nodes():
    assert place(SRUN) == Placement(rank=7, world_size=10, local_rank=3, local_world_size=4, launcher="srun")
    assert place(SRUN | {"SLURM_PROCID": "8", "SLURM_LOCALID": "0", "SLURM_NODEID": "2"}).local_world_size == 2


@pytest.mark.parametrize("env", [{}, BATCH_SCRIPT, BATCH_SCRIPT | {"SLURM_STEP_NUM_TASKS": "1"}])
def test_a_shell_or_a_batch_script_waits_for_no_peers(env):
    assert place(env) is None


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        (TORCHRUN | {"RANK": "8"}, "RANK='8' .* from 0 to 7"),
        (TORCHRUN | {"WORLD_SIZE": "two"}, "WORLD_SIZE='two'"),
        (TORCHRUN | {"MASTER_PORT": "1"}, "MASTER_ADDR is not set"),
        (TORCHRUN | {"MASTER_PORT": "70000"}, "MASTER_PORT='70000'"),
        (SRUN | {"SLURM_NODEID": "3"}, "no entry for SLURM_NODEID=3"),
    ],
)
def test_a_broken_environment_is_named(env, expected):
    with pytest.raises(Refusal, match=expected):
        master_port(place(env), env)
        master_address(place(env), env)


def test_enroots_copies_of_slurms_variables_are_not_torchrun():
    assert place(SRUN | {"RANK": "7", "WORLD_SIZE": "10", "LOCAL_RANK": "3"}) == place(SRUN)
    assert place(BATCH_SCRIPT | {"SLURM_STEP_NUM_TASKS": "1", "RANK": "0", "WORLD_SIZE": "1"}) is None
    assert place(SRUN | {"RANK": "7", "WORLD_SIZE": "10", "LOCAL_WORLD_SIZE": "1"}).launcher == "torchrun"
    assert place(SRUN | {"RANK": "7", "WORLD_SIZE": "20"}).launcher == "torchrun"


def test_without_scontrol_a_nodes_name_is_its_address(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("SLURMD_NODENAME", "r4-10")
    assert own_address(place(SRUN)) == "r4-10"


def test_tasks_that_slurm_did_not_bind_do_not_take_one_gpu_for_their_own(monkeypatch):
    monkeypatch.setenv("SLURMD_TRES_BIND", "gpu:none")
    assert choose_device("auto", place(SRUN), 4) == torch.device("cuda", 3)
    with pytest.raises(Refusal, match="4 ranks but 1 visible GPU"):
        choose_device("auto", place(SRUN), 1)


def test_the_local_rank_is_not_always_the_device_number():
    assert choose_device("auto", place(SRUN), 1) == torch.device("cuda", 0)
    assert choose_device("cuda", place(SRUN), 4) == torch.device("cuda", 3)
    with pytest.raises(Refusal, match="4 ranks but 2 visible GPUs"):
        choose_device("auto", place(SRUN), 2)
    with pytest.raises(Refusal, match=r"2 ranks but 1 visible GPU\."):
        choose_device("auto", Placement(rank=0, world_size=2, local_rank=0, local_world_size=2), 1)
    assert choose_device("auto", place(SRUN), 0) == choose_device("cpu", place(SRUN), 2) == torch.device("cpu")


def test_ranks_share_gpus_only_on_request():
    places = [Placement(rank=n, world_size=5, local_rank=n, local_world_size=5) for n in range(5)]
    assert [choose_device("auto", each, 2, share_gpus=True).index for each in places] == [0, 1, 0, 1, 0]
    with pytest.raises(Refusal, match=r"5 ranks but 2 visible GPUs.*run\.share_gpus=true"):
        choose_device("auto", places[0], 2)


def test_a_gpu_in_exclusive_mode_cannot_be_shared(monkeypatch):
    def set_device(device):
        raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")

    monkeypatch.setattr(torch.cuda, "set_device", set_device)
    with pytest.raises(Refusal, match=r"run\.share_gpus=true, but cuda:0 .* exclusive"):
        take_gpu(torch.device("cuda", 0), share_gpus=True)
    with pytest.raises(RuntimeError, match="busy"):
        take_gpu(torch.device("cuda", 0), share_gpus=False)


def test_threads_follow_slurm_or_share_the_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(13))
    monkeypatch.setattr("pathlib.Path.read_text", lambda _: "max 100000")
    assert place(SRUN).threads({"SLURM_CPUS_PER_TASK": "12"}) == 12
    assert place(SRUN).threads({"SLURM_CPUS_PER_TASK": "14"}) == 3  # more than the node really has
    assert place(TORCHRUN).threads({"SLURM_CPUS_PER_TASK": "12"}) == 3
    monkeypatch.setattr("pathlib.Path.read_text", lambda _: "200000 100000")
    assert place(TORCHRUN).threads({}) == 1


@pytest.mark.parametrize(("own_address", "interface"), [("127.0.1.1", "lo"), ("192.0.2.7", None)])
def test_gloo_is_steered_to_the_master_if_the_host_name_is_loopback(monkeypatch, own_address, interface):
    from ithaca.engine.job import rendezvous

    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    monkeypatch.setattr("socket.gethostbyname", lambda name: own_address)
    rendezvous.steer_gloo("127.0.0.1")
    assert rendezvous.os.environ.get("GLOO_SOCKET_IFNAME") == interface
