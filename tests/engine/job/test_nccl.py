"""NCCL's variables, on real ranks that are told they have GPUs. NCCL itself does not run here."""

import os
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from ithaca.engine.config.load import load_config
from ithaca.engine.doctor.examine import examine
from ithaca.engine.job import nccl
from ithaca.engine.job.job import Job
from ithaca.engine.plan.estimate import plan_for
from ithaca.engine.plan.resolve import cluster_for
from ithaca.engine.runtime import setup as runtime
from ithaca.engine.training.resume import Start
from ithaca.engine.weights.source import ResumeSource
from ithaca.parallel_state.errors import Refusal
from tests.ranks import run_ranks

GIB = 2**30
ORDER = {"NCCL_LAUNCH_ORDER_IMPLICIT": "1"}
SHARING = ORDER | {"NCCL_MAX_CTAS": "4", "NCCL_NET_GDR_LEVEL": "LOC", "NCCL_NVLS_ENABLE": "0"}
SHARE, EXACT = "run.share_gpus=true", "train.deterministic=true"


def pretend_nccl(patch, gpu="GPU-0", version=(2, 30, 7), started=False):
    patch.setattr(dist, "get_backend_config", lambda: "cpu:gloo,cuda:nccl")
    patch.setattr(nccl.nccl, "version", lambda: version)
    patch.setattr(nccl, "nccl_has_started", lambda device: started)
    patch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid=gpu, total_memory=80 * GIB))
    patch.setattr(runtime, "computes_bf16", lambda device: True)


def variables():
    return {name: value for name, value in os.environ.items() if name.startswith("NCCL_")}


@pytest.fixture
def configure(monkeypatch, tmp_path):
    """As rank 0 of four that are all on one GPU."""
    monkeypatch.setattr(nccl, "SITE_FILE", tmp_path / "site.conf")
    monkeypatch.setattr(nccl.pwd, "getpwuid", lambda _: SimpleNamespace(pw_dir=tmp_path))
    job = SimpleNamespace(rank=0, world_size=4, device=torch.device("cuda", 0), from_all=lambda own: [own] * 4)

    def configure(*keys, env=(), **library):
        config = load_config("tiny", list(keys))
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", {"SLURMD_NODENAME": "n1", **dict(env)})
            pretend_nccl(patch, **library)
            for _ in range(2):  # as the launcher and then `train` do
                nccl.configure_nccl(job, deterministic=config.train.deterministic, share_gpus=config.run.share_gpus)
            return variables()

    return configure


def test_launches_are_ordered_unless_the_user_or_the_site_says_otherwise(configure, tmp_path):
    assert configure() == ORDER
    assert configure(env={"NCCL_LAUNCH_ORDER_IMPLICIT": "0"}) == {"NCCL_LAUNCH_ORDER_IMPLICIT": "0"}
    (tmp_path / "site.conf").write_text("# NCCL_ALGO=Tree\nNCCL_LAUNCH_ORDER_IMPLICIT=0\n")
    assert configure(EXACT) == {"NCCL_ALGO": "Ring"}


def test_a_deterministic_run_takes_the_ring_and_refuses_another_algorithm(configure, tmp_path):
    assert configure(EXACT) == ORDER | {"NCCL_ALGO": "Ring"}
    assert configure(EXACT, env={"NCCL_ALGO": "ring"})["NCCL_ALGO"] == "ring"
    assert configure(env={"NCCL_ALGO": "Tree"})["NCCL_ALGO"] == "Tree"
    with pytest.raises(Refusal, match=r"train\.deterministic=true needs NCCL_ALGO=Ring, .* NCCL_ALGO=Ring,Tree\."):
        configure(EXACT, env={"NCCL_ALGO": "Ring,Tree"})
    (tmp_path / "site.conf").write_text("NCCL_ALGO=Ring\n")
    (tmp_path / ".nccl.conf").write_text("NCCL_ALGO=NVLS\n")
    with pytest.raises(Refusal, match="NCCL_ALGO=NVLS"):
        configure(EXACT)


def test_a_program_that_has_used_nccl_already_is_told(configure, capsys):
    assert configure(started=True) == {}
    assert "warning: NCCL has started without NCCL_LAUNCH_ORDER_IMPLICIT=1." in capsys.readouterr().err
    with pytest.raises(Refusal, match=r"train\.deterministic=true comes too late: .* NCCL_ALGO=Ring"):
        configure(EXACT, started=True)
    exported = ORDER | {"NCCL_ALGO": "Ring"}
    assert configure(EXACT, env=exported, started=True) == exported


def test_ranks_share_a_gpu_in_the_way_that_their_nccl_allows(configure):
    assert configure(SHARE) == SHARING | {"NCCL_MULTI_RANK_GPU_ENABLE": "1"}
    as_hosts = {"NCCL_HOSTID": "n1-rank-0", "NCCL_MNNVL_ENABLE": "0", "NCCL_NET": "Socket", "NCCL_SOCKET_IFNAME": "lo"}
    assert configure(SHARE, version=(2, 28, 9)) == SHARING | as_hosts
    off = {"NCCL_MULTI_RANK_GPU_ENABLE": "0"}
    assert configure(SHARE, env=off) == SHARING | as_hosts | off


@pytest.mark.parametrize(("name", "value"), [("NCCL_NVLS_ENABLE", "1"), ("NCCL_HOSTID", "mine")])
def test_a_variable_that_prevents_sharing_is_refused(configure, name, value):
    with pytest.raises(Refusal, match=rf"run\.share_gpus=true needs {name}=.* has {name}={value}\."):
        configure(SHARE, env={name: value}, version=(2, 29, 7))


def choose_on_two_gpus():
    """Ranks 0 and 2 have one GPU, and rank 1 has the other. It stops where the groups would be made."""
    job, patch, config = Job("cuda:0"), pytest.MonkeyPatch(), load_config("tiny", [SHARE])
    pretend_nccl(patch, gpu=f"GPU-{job.rank % 2}", version=(2, 28, 9))

    def stop(config, cluster):
        raise StopIteration(cluster)

    patch.setattr(runtime, "plan_for", stop)
    with pytest.raises(StopIteration) as stopped:
        runtime.start_runtime(config, job)
    with pytest.raises(Refusal, match=r"--output .* 2 ranks share one"):
        examine(config, job, "site.yaml")
    return stopped.value.value.hardware.memory_gib, variables()


def test_ranks_count_the_sharers_of_the_fullest_gpu_and_divide_its_memory():
    memories, settings = zip(*run_ranks(3, choose_on_two_gpus), strict=True)
    assert memories == (40, 40, 40)
    assert {each["NCCL_MAX_CTAS"] for each in settings} == {"8"}
    assert len({each["NCCL_HOSTID"] for each in settings}) == 3


def test_a_plan_gives_each_sharer_its_part_less_a_context_of_its_own(tmp_path):
    (one_gpu := tmp_path / "one.yaml").write_text("extends: h100\nmemory_gib: 80\ndevices_per_node: 1")
    configs = [load_config("tiny", keys) for keys in ([], [SHARE])]
    usable = [plan_for(config, cluster_for(config, 4, str(one_gpu))).usable_bytes / GIB for config in configs]
    assert usable == pytest.approx([0.9 * 78, 0.9 * 18])


def test_sharing_is_no_change_to_a_resumed_run():
    stored = load_config("tiny").model_dump(mode="json")
    config = load_config("tiny", [SHARE, "log.every=3"])
    state = {"dtype": "fp32", "updates": 1, "recent_norms": [], "skipped_in_a_row": 0, "data": {}}
    saved = SimpleNamespace(config=stored, path="saved", step=1, state=state)
    (change,) = Start(ResumeSource(config, saved, resumes=True)).changes()
    assert change.startswith("changed: log.every")
