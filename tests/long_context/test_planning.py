"""The planner on linear attention, latent attention and sinks, against Transformers, real ranks and traces."""

from dataclasses import replace
from itertools import product

import pytest
import torch

from benchmarks.planner import HYBRID, LATENT, SAME_PICKS, SINKS, planned, predicted_and_measured
from ithaca.engine.config.load import load_config
from ithaca.engine.diagnostics.rehearsal import trace
from ithaca.engine.plan.estimate import plan_for
from ithaca.engine.plan.flops import parameter_count
from ithaca.engine.plan.hardware import load_hardware
from ithaca.engine.plan.kernels import IN_THE_CONTAINER, choose_kernels
from ithaca.engine.plan.peak import INTERPRETER_BYTES
from ithaca.engine.plan.report import as_text
from ithaca.engine.plan.resolve import cluster_for
from ithaca.engine.plan.search import search
from ithaca.engine.plan.warnings import setting_warnings
from ithaca.engine.runtime.backends import delta_needs_of, needs_of
from ithaca.engine.runtime.setup import DTYPES
from ithaca.models.attention.kernels import choose_kernel
from ithaca.models.delta.kernels import Fla, delta_candidates, fla
from ithaca.parallel_state.errors import Refusal
from ithaca.tools.ui.picture import picture
from tests.engine.plan.test_kernels import CAPABILITIES, LIBRARIES
from tests.engine.plan.test_traffic import MEMORIES, counted_steps, counted_steps_on_documents
from tests.engine.test_by_document import SECTIONS
from tests.engine.test_slow_attention import machine
from tests.oracle import transformers_model
from tests.ranks import run_ranks

from .reference import DEEPSEEK, GPT_OSS, NEXT, QWEN, config_on

PRESETS = "qwen3.5-9b", "qwen3.5-35b-a3b", "qwen3-next-80b-a3b", "deepseek-v3", "gpt-oss-20b", "gpt-oss-120b"
ODD_HEADS = {"linear_num_key_heads": 3, "linear_num_value_heads": 6}
DENSE_DEEPSEEK = DEEPSEEK | {"first_k_dense_replace": 3, "num_hidden_layers": 3}
QLORA = {"rank": 4, "quantize": "nf4"}
SHALLOW = "model.num_hidden_layers=2 model.vocab_size=8192 model.pad_token_id=null train.global_batch=1"
SHALLOW += " data.seq_len=256K memory.loss_tile_tokens=16K"
# Each has a preset and its keys. A narrow MLP lets the mixer set the peak.
LINEAR = "qwen3.5-9b", "model.intermediate_size=2048"
GATED = "qwen3.5-9b", "model.intermediate_size=2048 model.full_attention_interval=1"
SPARSE = "qwen3-next-80b-a3b", "model.full_attention_interval=2 model.num_experts=32"
EXPANDING = "deepseek-v3", ""
OSS = "gpt-oss-20b", "model.sliding_window=1M"  # A CPU traces a short window in many calls.


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_has_as_many_parameters_as_in_transformers(name):
    model = load_config(name).model
    with torch.device("meta"):
        theirs = transformers_model(model)
    assert sum(weight.numel() for weight in theirs.parameters()) == parameter_count(model.spec)


def assert_sent(by_rank, note):
    predicted = by_rank[0][1]
    counted = {axis: sum(sent[axis] for sent, *_ in by_rank) / len(by_rank) for axis in predicted}
    assert counted == pytest.approx(predicted, rel=1e-12), note


@pytest.mark.parametrize(
    ("name", "model", "sections"),
    [
        ("tp2 ring2", QWEN | ODD_HEADS, {"train": {"dtype": "bf16"}}),
        slow("tp2 sp2", DENSE_DEEPSEEK, {"parallel": {"sp_overlap": 2}}),
        slow("tp2 sp2", NEXT, {"parallel": {"sp_overlap": 2}, "kernels": {"fp8": "emulated"}}),
        slow("ring4", QWEN, {}),
        slow("tp2 ring2", DEEPSEEK | {"q_lora_rank": None}, {}),
        slow("sp2 ring2", DENSE_DEEPSEEK, {"parallel": {"ring_mode": "all_gather"}}),
        slow("tp2 sp2", GPT_OSS, {}),
    ],
    ids=lambda value: value.get("model_type", "") if isinstance(value, dict) else value,
)
def test_the_formulas_give_what_ranks_send(name, model, sections):
    train = {"micro_batch": 1, "global_batch": 1} | sections.get("train", {})
    sections = sections | {"data": {"seq_len": 48, "document_mask": False}, "train": train}
    model = model | {"num_hidden_layers": 4}
    changes = [{"memory": MEMORIES[3]}, {"memory": MEMORIES[4]}]
    changes += [{"memory": MEMORIES[3], "lora": QLORA}] * ("tp" in name)
    configs = [config_on(name, model, **sections | change)[1] for change in changes]
    for change, by_rank in zip(changes, zip(*run_ranks(4, counted_steps, configs), strict=True), strict=True):
        assert_sent(by_rank, change)


@pytest.mark.slow
def test_documents_send_what_their_placement_says():
    cases = [("ring4", QWEN), ("sp2 ring2", QWEN | ODD_HEADS), ("sp4", QWEN), ("sp2 ring2", DENSE_DEEPSEEK)]
    sections = SECTIONS | {"train": SECTIONS["train"] | {"micro_batch": 1}, "memory": MEMORIES[3]}
    configs = [config_on(name, model, **sections)[1] for name, model in cases]
    for case, by_rank in zip(cases, zip(*run_ranks(4, counted_steps_on_documents, configs), strict=True), strict=True):
        assert_sent(by_rank, case)


def test_linear_layers_send_the_same_on_the_ring_at_any_length():
    keys = "model.full_attention_interval=33 parallel.ring=8 memory.mode=lean"
    short, long = (planned("qwen3.5-9b", f"{keys} data.seq_len={n}", 8).traffic["ring"] for n in ("64K", "1M"))
    assert short == long > 0


@pytest.mark.parametrize(
    ("model", "ranks", "keys"),
    [
        slow(LINEAR, 4, "memory.mode=fastest parallel.sp=4"),
        (LINEAR, 4, "memory.mode=lean parallel.ring=4 memory.tile_tokens=8K"),
        slow(GATED, 1, "memory.mode=lean memory.tile_tokens=0"),
        (EXPANDING, 4, "memory.mode=lean parallel.ring=4 memory.tile_tokens=16K"),
        (OSS, 4, "memory.mode=lean parallel.sp=4 parallel.ep=4 memory.tile_tokens=0"),
        slow(LINEAR, 1, "memory.mode=lean memory.tile_tokens=0"),
        slow(LINEAR, 2, "memory.mode=smallest parallel.sp=2 memory.tile_tokens=8K memory.head_groups=2"),
        slow(GATED, 4, "memory.mode=fastest parallel.tp=2 parallel.ring=2"),
        slow(SPARSE, 4, "memory.mode=fastest parallel.sp=4 parallel.ep=4"),
        slow(SPARSE, 4, "memory.mode=lean parallel.ring=2 parallel.tp=2 parallel.ep=2"),
        slow(EXPANDING, 4, "memory.mode=fastest parallel.tp=2 parallel.ring=2"),
        slow(EXPANDING, 4, "memory.mode=smallest parallel.sp=4 memory.tile_tokens=16K memory.head_groups=8"),
        slow(EXPANDING, 2, "memory.mode=lean parallel.tp=2 lora.rank=16 lora.quantize=nf4 data.seq_len=1K"),
        slow(OSS, 4, "memory.mode=fastest parallel.sp=4 parallel.ep=4"),
    ],
)
def test_the_estimate_is_near_the_trace(model, ranks, keys):
    preset, own = model
    found = trace(planned(preset, f"{SHALLOW} {own} {keys}", ranks))
    assert found.estimated_tensor_bytes == pytest.approx(found.tensor_bytes, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "keys"),
    [
        (1, HYBRID),
        (2, f"{LATENT} parallel.tp=2 data.seq_len=32K"),
        (2, f"{SINKS} parallel.sp=2 parallel.ep=2 data.seq_len=32K {SAME_PICKS}"),
    ],
    ids=["hybrid", "latent", "sinks"],
)
def test_the_estimate_is_near_a_real_runs_peak(ranks, keys):
    predicted, measured = predicted_and_measured(ranks, f"memory.mode=fastest {keys}")
    assert measured > 2 * INTERPRETER_BYTES, "the tensors should outweigh the interpreter"
    assert predicted == pytest.approx(measured, rel=0.1)


def h100_of(capability):
    return load_hardware("h100").model_copy(update={"compute_capability": float("{}.{}".format(*capability))})


@pytest.mark.parametrize("keys", ["", "train.dtype=fp32", "train.deterministic=true", "model.linear_key_head_dim=512"])
def test_the_plan_takes_the_linear_kernel_that_the_engine_takes(monkeypatch, keys):
    config = load_config("qwen3.5-9b", ["train.dtype=bf16", *keys.split()])
    monkeypatch.setattr(fla, "_triton_version", lambda: fla.LEAST_TRITON)
    for capability, installed in product(CAPABILITIES, [set(), {"fla"}]):
        monkeypatch.setattr(Fla, "missing", lambda _, found=installed: None if found else "it is not installed")
        needs = delta_needs_of(config, machine(monkeypatch, capability), DTYPES[config.train.dtype])
        kernels = choose_kernels(config, h100_of(capability), frozenset(installed))
        assert kernels.linear_attention == delta_candidates("auto", needs)[0].key, (capability, installed)


@pytest.mark.parametrize("keys", ["", "train.dtype=fp32", "model.v_head_dim=64"])
def test_the_plan_pads_the_values_that_the_engine_pads(monkeypatch, keys):
    config = load_config("deepseek-v3", ["train.dtype=bf16", *keys.split()])
    for capability, installed in product(CAPABILITIES, LIBRARIES):
        needs = needs_of(config, machine(monkeypatch, capability, installed), DTYPES[config.train.dtype])
        kernel = choose_kernel("auto", needs)
        narrow = kernel.takes_narrow_values(needs.device, needs.head_size, needs.value_size)
        kernels = choose_kernels(config, h100_of(capability), frozenset(installed))
        assert (kernels.attention, kernels.narrow_values) == (kernel.key, narrow), (capability, installed)


@pytest.mark.parametrize(
    ("preset", "keys", "without", "with_them"),
    [
        ("qwen3.5-9b-1m", "", "linear attention by plain PyTorch", "linear attention by flash-linear-attention"),
        ("deepseek-v3", "model.num_hidden_layers=3 data.seq_len=1M parallel.sp=8", "padded", "FlashAttention 4\n"),
    ],
)
def test_what_is_installed_changes_the_speed_and_not_the_memory(preset, keys, without, with_them):
    config = load_config(preset, keys.split())
    cluster = cluster_for(config, 8, "h100")
    bare, full = (plan_for(config, replace(cluster, libraries=each)) for each in (frozenset(), IN_THE_CONTAINER))
    assert (bare.memory, bare.peak) == (full.memory, full.peak)
    assert full.step_s < 0.9 * bare.step_s
    assert without in as_text(bare) and with_them in as_text(full)


def test_the_linear_heads_limit_tp_and_sp():
    with pytest.raises(Refusal, match=r"parallel.tp=8 exceeds model.linear_num_key_heads=4"):
        planned("tiny-hybrid", "parallel.tp=8", 8)
    plan = planned("tiny-hybrid", "parallel.sp=8", 8)
    assert "exceeds model.linear_num_key_heads=4" in setting_warnings(plan.config, plan.layout, plan.memory)[0]
    assert picture(plan)["linear_heads"] == [[[(0, 1)], [], [(1, 2)], [], [(2, 3)], [], [(3, 4)], []]]
    config = load_config("tiny-hybrid", ["data.seq_len=64K", "train.global_batch=1"])
    assert max(each.layout.size("tp", "sp") for each in search(config, plan.cluster).ranked) == 4


@pytest.mark.parametrize(
    ("preset", "keys", "groups"),
    [("qwen3.5-9b", "", 1), ("deepseek-v3", "", 2), ("deepseek-v3", "parallel.ring=2", 1), ("gpt-oss-20b", "", 2)],
)
def test_groups_overlap_where_a_second_one_costs_little(preset, keys, groups):
    assert planned(preset, f"data.seq_len=128K parallel.sp=4 memory.mode=lean {keys}", 8).work.sp_overlap == groups
