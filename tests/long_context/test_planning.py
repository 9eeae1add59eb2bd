"""The planner on linear attention, latent attention and sinks, against Transformers, real ranks and traces."""

import pytest
import torch

from benchmarks.planner import planned
from ithaca.engine.config.load import load_config
from ithaca.engine.plan.flops import parameter_count
from tests.engine.plan.test_traffic import MEMORIES, counted_steps, counted_steps_on_documents
from tests.engine.test_by_document import SECTIONS
from tests.oracle import transformers_model
from tests.ranks import run_ranks

from .reference import DEEPSEEK, GPT_OSS, NEXT, QWEN, config_on

PRESETS = "qwen3.5-9b", "qwen3.5-35b-a3b", "qwen3-next-80b-a3b", "deepseek-v3", "gpt-oss-20b", "gpt-oss-120b"
ODD_HEADS = {"linear_num_key_heads": 3, "linear_num_value_heads": 6}
DENSE_DEEPSEEK = DEEPSEEK | {"first_k_dense_replace": 3, "num_hidden_layers": 3}
LORAS = [{"rank": 4}, {"rank": 4, "quantize": "nf4"}]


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
        ("tp2 sp2", NEXT, {"parallel": {"sp_overlap": 2}, "kernels": {"fp8": "emulated"}}),
        ("ring4", QWEN, {}),
        ("tp2 sp2", DEEPSEEK, {"parallel": {"sp_overlap": 2}}),
        ("tp2 ring2", DENSE_DEEPSEEK | {"q_lora_rank": None}, {}),
        ("sp2 ring2", DENSE_DEEPSEEK, {"parallel": {"ring_mode": "all_gather"}}),
        ("tp2 sp2", GPT_OSS, {}),
    ],
    ids=lambda value: value.get("model_type", "") if isinstance(value, dict) else value,
)
def test_the_formulas_give_what_ranks_send(name, model, sections):
    train = {"micro_batch": 1, "global_batch": 1} | sections.get("train", {})
    sections = sections | {"data": {"seq_len": 48, "document_mask": False}, "train": train}
    model = model | {"num_hidden_layers": 4}
    changes = [{"memory": MEMORIES[3]}, {"memory": MEMORIES[4]}]
    changes += [{"memory": MEMORIES[3], "lora": lora} for lora in LORAS if "tp" in name]
    configs = [config_on(name, model, **sections | change)[1] for change in changes]
    for change, by_rank in zip(changes, zip(*run_ranks(4, counted_steps, configs), strict=True), strict=True):
        assert_sent(by_rank, change)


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
