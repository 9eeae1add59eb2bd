"""The estimate of peak memory against real runs, and against traces of the real step."""

import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benchmarks.planner import WIDE, planned, predicted_and_measured
from ithaca.engine.data import Sample
from ithaca.engine.diagnostics import rehearsal
from ithaca.engine.diagnostics.rehearsal import measure, trace
from ithaca.engine.plan.peak import INTERPRETER_BYTES
from ithaca.engine.runtime.trainer import Trainer
from ithaca.parallel_state.torch_private import start_fake_world

GIB = 2**30
SHALLOW = "model.num_hidden_layers=2 model.vocab_size=8192 memory.loss_tile_tokens=64K"
LONG = f"{SHALLOW} train.global_batch=1 data.seq_len=512K"
UNBANDED = "model.sliding_window_pattern=2 model.sliding_window=1M"  # A CPU traces a short window in many calls.
LORA = f"{SHALLOW} train.global_batch=1 data.seq_len=256 lora.rank=64"


@pytest.mark.parametrize(
    ("ranks", "overrides"),
    [
        (1, "memory.mode=fastest data.seq_len=12K"),
        (2, f"memory.mode=lean {WIDE} train.global_batch=2 train.steps=1"),
    ],
)
def test_the_estimate_is_near_a_real_runs_peak(ranks, overrides):
    predicted, measured = predicted_and_measured(ranks, overrides)
    assert measured > 2 * INTERPRETER_BYTES, "the tensors should outweigh the interpreter"
    assert predicted == pytest.approx(measured, rel=0.1)


@pytest.mark.parametrize(
    ("preset", "ranks", "overrides"),
    [
        ("qwen3-4b", 8, f"{LONG} memory.mode=fastest parallel.tp=2 parallel.sp=2 parallel.ring=2"),
        (
            "llama3.1-8b",
            4,
            f"{LONG} memory.mode=lean memory.tile_tokens=64K parallel.ring=4 parallel.ring_mode=all_gather",
        ),
        ("llama3.1-8b", 4, f"{SHALLOW} memory.mode=fastest parallel.pp=2 data.seq_len=32K train.dtype=fp32"),
        ("llama3.1-8b", 4, f"{LONG} memory.mode=lean parallel.sp=4"),
        ("llama3.2-1b", 8, "model.num_hidden_layers=2 memory.mode=lean parallel.replicas=2 data.seq_len=1K"),
        ("qwen2.5-7b", 1, f"{LORA} memory.mode=fastest data.seq_len=32K lora.targets=[q_proj,v_proj]"),
        ("qwen2.5-7b", 4, f"{LORA} memory.mode=fastest model.vocab_size=152064 train.global_batch=8"),
        ("qwen3-4b", 4, f"{LORA} memory.mode=lean model.vocab_size=152064"),
        ("qwen2.5-7b", 2, f"{LORA} memory.mode=lean lora.quantize=nf4"),
        ("gemma3-1b", 2, f"{LONG} memory.mode=fastest {UNBANDED} model.final_logit_softcapping=30"),
        ("olmo3-7b", 2, f"{LONG} memory.mode=fastest parallel.tp=2 model.pad_token_id=null {UNBANDED}"),
        (
            "olmo2-1b",
            2,
            f"{LONG} model.pad_token_id=null memory.mode=lean memory.tile_tokens=0 memory.head_groups=2 parallel.sp=2",
        ),
        pytest.param(
            "qwen2.5-72b",
            64,
            "data.seq_len=128K train.global_batch=1 parallel.tp=8 parallel.sp=8 memory.mode=lean",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_estimate_is_near_the_trace(preset, ranks, overrides):
    plan = planned(preset, overrides, ranks)
    found = trace(plan)
    assert found.estimated_tensor_bytes == pytest.approx(found.tensor_bytes, rel=0.1)
    assert found.offloaded_bytes == 0
    if preset == "qwen2.5-72b":  # the whole model, as a rank of 64
        assert plan.fits
        assert plan.peak.bytes == pytest.approx(found.tensor_bytes, rel=0.1)


@pytest.mark.parametrize("mode", ["fastest", "lean memory.tile_tokens=0"])
def test_documents_take_no_more_memory_than_one_long_one(mode, monkeypatch):
    """Of 400 random mixes, this one gave a rank the most to attend."""
    plan = planned("llama3.1-8b", f"{LONG} parallel.sp=4 memory.mode={mode}", 4)
    one = trace(plan)
    starts = np.cumsum([8047, 7885, 3702, 33457, 10591, 25128, 26645, 62259, 2563, 89519, 55962, 27908])
    monkeypatch.setattr(rehearsal._SingleDocuments, "__getitem__", lambda *_: Sample(np.zeros(2**19 + 1, int), starts))
    monkeypatch.setattr(rehearsal, "start_fake_world", lambda _, ranks: start_fake_world(3, ranks))
    assert trace(plan).tensor_bytes <= 1.001 * one.tensor_bytes


def test_the_trace_counts_offloaded_tensors_as_the_hosts():
    keys = f"{LONG} model.num_hidden_layers=4 parallel.sp=8 memory.mode=lean memory.tile_tokens=0"
    kept = trace(planned("llama3.1-8b", keys, 8))
    plan = planned("llama3.1-8b", f"{keys} memory.offload_activations=true memory.offload_optimizer=true", 8)
    parked = trace(plan)
    block, table = 218_112_000, 8192 * 4096
    moments, layer = 8 * (4 * block + 2 * table + 4096) // 8, 2 * 65536 * 4096 * 2 + 65536 * 32 * 4
    assert parked.offloaded_bytes == moments + 4 * layer
    # Two layers are back on the device. The peak moves down two blocks, where their gradients' shards are held, and
    # a block's reduce buffer in place of the head's.
    later = 2 * 4 * block / 8 + 4 * (block - table)
    assert kept.tensor_bytes - parked.tensor_bytes == pytest.approx(moments + 2 * layer - later, rel=0.01)
    assert parked.estimated_tensor_bytes == pytest.approx(parked.tensor_bytes, rel=0.1)
    assert parked.offloaded_bytes <= plan.peak.host_parts["optimizer"] + plan.peak.host_parts["activations"]


@pytest.mark.parametrize(("recipe", "limit", "card_gib"), [("lora", 24e9, 23.5), ("qlora", 14e9, 15.5)])
def test_the_adapter_recipes_fit_one_small_card(recipe, limit, card_gib, tmp_path):
    (tmp_path / "card.yaml").write_text(f"extends: h100\nmemory_gib: {card_gib}\nhost_memory_gib: 32")
    plan = planned(f"qwen2.5-7b-{recipe}", "", hardware=str(tmp_path / "card.yaml"))
    assert plan.fits and plan.peak.bytes < limit and plan.layout.world_size == 1
    assert (plan.config.data.seq_len, plan.config.lora.rank) == (32768, 64)


def test_fp8_speeds_up_the_matmuls_where_the_hardware_has_it():
    for hardware, least, most in [("h100", 0.5, 0.6), ("a100", 1, 1)]:
        fp8, plain = (planned("llama3.1-8b-8k", f"kernels.fp8={on}", None, hardware) for on in ("auto", "off"))
        assert least <= fp8.seconds["matmuls"] / plain.seconds["matmuls"] <= most


def test_offloaded_activations_take_their_own_size_on_the_host():
    keys = "memory.mode=smallest train.global_batch=1 data.seq_len=65K"
    assert planned("llama3.1-8b", keys, 1).peak.host_parts["activations"] == 32 * 65 * 1024 * 4096 * 2


@pytest.mark.parametrize("layout", ["parallel.tp=2 parallel.sp=2", "parallel.pp=4 model.num_hidden_layers=4"])
def test_a_rank_can_be_played_with_real_tensors(layout, monkeypatch):
    # The fake broadcast, which only a CPU uses, leaves what the allocator gave. A GPU's fake all-gather fills it.
    real = torch.distributed.broadcast
    monkeypatch.setattr(torch.distributed, "broadcast", lambda part, **rest: real(part.fill_(1), **rest))
    plan = planned(
        "tiny", f"{layout} data.seq_len=32 train.dtype=fp32 train.global_batch=8 train.micro_batch=1", 4, "cpu"
    )
    seconds, stages, passes, update = [], [], Trainer.compute_gradients, Trainer.update

    def timed_passes(trainer, batch):
        seconds.append((10 if seconds else 1000) * len(batch.micro_batches))  # as if the first step compiled
        stages.append(trainer.groups.pp.rank)
        return passes(trainer, batch)

    def timed_update(trainer, *arguments):
        assert trainer.gradients.shards().keys() == trainer.weights.keys(), "the backward pass left weights out"
        seconds.append(1)
        update(trainer, *arguments)

    monkeypatch.setattr(Trainer, "compute_gradients", timed_passes)
    monkeypatch.setattr(Trainer, "update", timed_update)
    monkeypatch.setattr(rehearsal, "time", SimpleNamespace(perf_counter=lambda: sum(seconds)))
    for name in "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR":
        monkeypatch.setenv(name, "")
    found = measure(plan, torch.device("cpu"))
    assert "ithaca-private-" in os.environ["TORCHINDUCTOR_CACHE_DIR"]
    assert stages == [plan.peak.pp_rank] * 2
    assert found.compute_s == 8 * 10 + 1  # all eight micro-batches, however many were run, and the update
