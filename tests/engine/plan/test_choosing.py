"""`memory.mode: auto`, `resolve`, the recipes, and what an out-of-memory error says."""

import re
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.planner import planned
from ithaca.engine.config.dump import dump_config
from ithaca.engine.config.load import load_config
from ithaca.engine.config.presets import preset_names
from ithaca.engine.job.job import Job
from ithaca.engine.plan.documents import Documents
from ithaca.engine.plan.estimate import Plan, for_hardware, options, plan_for
from ithaca.engine.plan.flops import parameter_count
from ithaca.engine.plan.kernels import NAMES
from ithaca.engine.plan.resolve import cluster_for, resolve
from ithaca.engine.runtime import setup as runtime
from ithaca.engine.runtime.out_of_memory import explained_out_of_memory
from ithaca.parallel_state.errors import Refusal
from tests.ranks import run_ranks

RECIPES = {
    "llama3.2-1b-8k": (8192, 8),
    "llama3.1-8b-8k": (8192, 8),
    "llama3.1-70b-8k": (8192, 64),
    "llama3.1-405b-8k": (8192, 16384),
    "qwen3-4b-128k": (131072, 4),
    "llama3.1-8b-128k": (131072, 8),
    "qwen2.5-72b-128k": (131072, 64),
    "qwen3-30b-a3b-8k": (8192, 8),
    "qwen3-30b-a3b-128k": (131072, 16),
    "qwen3-235b-a22b-8k": (8192, 256),
    "qwen3.5-9b-1m": (1048576, 8),
    "gpt-oss-20b-128k": (131072, 8),
}


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_fits_its_h100s_and_wastes_nothing_on_padding(name):
    assert {preset for preset in preset_names() if preset.endswith(("k", "-1m"))} == set(RECIPES)
    plan = planned(name, "")
    assert (plan.config.data.seq_len, plan.cluster.ranks) == RECIPES[name]
    assert plan.fits
    assert plan.work.shape.micro_batches * plan.work.shape.tokens * plan.layout.dp == plan.config.step_tokens


@settings(max_examples=40)
@given(st.integers(1, 2048), st.sampled_from(["tp=2", "sp=8", "ring=4", "pp=4", "replicas=2"]))
def test_auto_takes_the_fastest_savings_that_fit(thousands, axis):
    keys = f"data.seq_len={thousands}K parallel.{axis}"
    plan, config = planned("llama3.1-8b", keys, 8), load_config("llama3.1-8b", keys.split())
    hardware = plan.cluster.hardware
    others = [
        Plan(c, plan.layout, memory, plan.cluster) for c, memory in options(for_hardware(config, hardware), hardware)
    ]
    fitting = [other.step_s for other in others if other.fits]
    assert plan.fits == bool(fitting)
    assert not fitting or plan.step_s <= min(fitting) or plan.memory == others[0].memory


def test_where_the_model_fits_a_step_sends_what_plain_data_parallelism_does():
    plan = planned("llama3.2-1b-8k", "")
    all_reduce_in_fp32 = 2 * 7 / 8 * 4 * parameter_count(plan.config.model.spec)
    assert sum(plan.traffic.values()) <= all_reduce_in_fp32


@pytest.mark.parametrize(
    ("name", "key"), [("llama3.1-8b-8k", "reshard_gradients_layers"), ("llama3.1-8b-128k", "recompute_layers")]
)
def test_auto_saves_in_no_more_layers_than_it_must(name, key):
    plan = planned(name, "")
    count = getattr(plan.memory, key)
    fewer = replace(plan, memory=replace(plan.memory, **{key: count - 1}))
    assert 0 < count < 32 and plan.fits and not fewer.fits


def test_llama_8b_keeps_its_weights_gathered_and_sends_only_gradients():
    plan = planned("llama3.1-8b-8k", "")
    assert (plan.memory.recompute_layers, plan.memory.reshard_weights_layers) == (0, 0)
    assert sum(plan.traffic.values()) / plan.work.shape.micro_batches < 35e9


def test_llama_8b_fits_one_node_at_8m_tokens():
    assert planned("llama3.1-8b", "data.seq_len=8M parallel.sp=8 train.global_batch=1", 8).fits


@pytest.mark.parametrize("keys", ["data.seq_len=128K parallel.sp=8", "data.seq_len=4M parallel.sp=8"])
def test_neither_the_data_nor_what_is_installed_changes_the_choice(keys):
    config = load_config("llama3.1-8b", keys.split())
    cluster = replace(cluster_for(config, 8, "h100"), libraries=frozenset())
    short = Documents([np.full(64, config.data.seq_len // 64)], 0.1, "")
    plain, other = plan_for(config, cluster), plan_for(config, replace(cluster, libraries=frozenset(NAMES)), short)
    assert (other.config, other.memory, other.peak) == (plain.config, plain.memory, plain.peak)
    assert other.step_s < plain.step_s / 2


def test_deterministic_flash_attentions_buffer_is_counted():
    keys = "data.seq_len=512K parallel.sp=8 memory.mode=smallest"
    plain, exact = (planned("llama3.1-8b", f"{keys} train.deterministic={on}", 8).peak.bytes for on in (False, True))
    assert exact - plain == pytest.approx(131 * 512 * 1024 * 128 * 4, rel=0.2)


def test_auto_saves_more_as_the_context_grows():
    lengths = ("16K", "256K", "4M")
    plans = [planned("llama3.1-8b", f"parallel.sp=8 train.global_batch=1 data.seq_len={n}", 8) for n in lengths]
    assert [(plan.config.memory.mode, plan.fits) for plan in plans] == [
        ("fastest", True),
        ("lean", True),
        ("smallest", True),
    ]


def test_auto_keeps_the_keys_that_are_set():
    plan = planned("llama3.1-8b", "data.seq_len=1M parallel.sp=8 memory.offload_activations=false", 8)
    assert plan.fits
    assert not plan.memory.offload_activations
    assert planned("llama3.1-8b-8k", "memory.reshard=true").memory.reshard_weights_layers == 32
    assert planned("llama3.1-8b-8k", "memory.reshard=false").memory.reshard_gradients_layers == 0
    assert not planned("llama3.1-8b", "data.seq_len=1M parallel.sp=8 memory.recompute_layers=0", 8).fits
    with pytest.raises(Refusal, match="Remove one of the two"):
        planned("llama3.1-8b", "memory.recompute_layers=0 memory.head_groups=2", 8)


def test_fitting_includes_the_hosts_memory(tmp_path):
    (small := tmp_path / "small.yaml").write_text("extends: h100\nhost_memory_gib: 256")
    keys = "data.seq_len=1M parallel.sp=8"
    assert planned("llama3.1-8b", keys, 8).memory.offload_activations
    plan = planned("llama3.1-8b", keys, 8, str(small))
    assert plan.fits
    assert not plan.memory.offload_activations
    forced = resolve(load_config("llama3.1-8b", [*keys.split(), "memory.mode=smallest"]), 8, str(small))
    assert not forced.fits
    assert "of host memory" in forced.report


def test_a_settled_config_is_frozen(tmp_path):
    config = load_config("llama3.1-8b-8k")
    resolved = resolve(config, 8, "h100").config
    assert (resolved.memory.mode, resolved.train.dtype, resolved.train.compile) == ("fastest", "bf16", True)
    assert config == load_config("llama3.1-8b-8k")
    (frozen := tmp_path / "frozen.yaml").write_text(dump_config(resolved))
    assert planned(str(frozen), "", 8, "h200").memory == planned("llama3.1-8b-8k", "").memory
    assert planned("llama3.1-8b-8k", "", 8, "h200").memory != planned("llama3.1-8b-8k", "").memory
    assert resolve(load_config("tiny"), 2, "cpu").config.train.dtype == "auto"


def savings_when_one_rank_has(gibs):
    config, found = load_config("tiny", ["data.seq_len=256K", "train.dtype=fp32"]), []
    for gib in gibs:
        with mock.patch.object(runtime, "host_memory_bytes", return_value=2**30 * (gib if dist.get_rank() else 100)):
            found.append(runtime.start_runtime(config, Job()).execution.memory)
    return found


def test_all_ranks_choose_for_the_poorest():
    first, second = run_ranks(2, savings_when_one_rank_has, [100, 5])
    assert first == second
    assert [memory.recompute_layers for memory in first] == [0, 2]


def in_a_pipeline_stage():
    raise RuntimeError("failed to run forward") from torch.OutOfMemoryError(
        "CUDA out of memory. Tried to allocate 2 GiB"
    )


def explaining(overrides):
    plan = planned("llama3.1-8b", overrides, 8)
    chosen = SimpleNamespace(plan=plan, groups=SimpleNamespace(rank=3))
    return explained_out_of_memory(load_config("llama3.1-8b", overrides.split()), chosen)


@pytest.mark.parametrize("fail", [lambda: torch.empty(2**58), lambda: bytearray(2**60), in_a_pipeline_stage])
def test_running_out_of_memory_says_what_would_fit(fail):
    keys = "data.seq_len=64K memory.mode=fastest"
    with pytest.raises(Refusal, match="rank 3 ran out of memory") as caught, explaining(keys):
        fail()
    advice = re.search(r"set (memory\S+(?: memory\S+)*)", str(caught.value))[1]
    assert planned("llama3.1-8b", f"{keys} {advice}", 8).fits


def test_with_every_saving_on_the_advice_is_the_layout_and_other_errors_pass():
    with (
        pytest.raises(Refusal, match="To need less, use more ranks"),
        explaining("data.seq_len=1M memory.mode=smallest memory.keep_inputs_every=2"),
    ):
        raise MemoryError
    with pytest.raises(RuntimeError, match="shapes"), explaining(""):
        torch.ones(2, 3) @ torch.ones(2, 3)
