"""What users of other trainers type is answered plainly, and never with a key that only looks alike."""

import re
import sys

import pytest

from ithaca.engine.config import other_trainers
from ithaca.engine.config.keys import all_keys
from ithaca.tools import cli

from .test_load import refusal


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("model.attention_dropout=0.1", "has no dropout"),
        ("lora.lora_dropout=0.05", "has no dropout"),
        ("lora.dora=true", "plain LoRA"),
        ("lora.bias=all", "plain LoRA"),
        ("dpo.beta=0.1", "does not train on preferences"),
        ("train.beta=0.1", "does not train on preferences"),
        ("rl=grpo", "no reinforcement learning"),
        ("model.teacher_model=a", "no distillation"),
        ("model.vision_config.depth=2", "text alone"),
        ("model.mtp_num_layers=1", "no multi-token prediction"),
        ("loss.label_smoothing=0.1", "no label smoothing"),
        ("train.loss-scale=1024", "no loss scaling"),
        ("optimizer.ema_decay=0.99", "--average"),
        ("memory.offload_param=true", "offloads no weights"),
        ("parallel.cp=2", "parallel.sp (Ulysses) and parallel.ring"),
        ("parallel.fsdp=true", "always on"),
        ("train.num_train_epochs=3", "train.steps or train.tokens"),
        ("optimizer.warmup_ratio=0.1", "is a count"),
        ("data.num_workers=2", "the keys here are"),
        ("optimizer.name=lion", "no such optimizer"),
        ("optimizer.name=adamw_torch_fused", "Adam is adamw"),
        ("train.dtype=float16", "no fp16"),
        ("train.dtype=fp8", "kernels.fp8"),
        ("model.model_type=qwen2_vl", "text alone"),
    ],
)
def test_it_is_told_plainly(override, words):
    message = refusal("tiny", override)
    assert words in message and "did you mean" not in message and "\n" not in message


@pytest.mark.parametrize(
    ("typed", "key"),
    [
        ("checkpoint.save_steps", "checkpoint.every"),
        ("train.per_device_train_batch_size", "train.micro_batch"),
        ("parallel.tensor_model_parallel_size", "parallel.tp"),
        ("parallel.virtual_pipeline_model_parallel_size", "parallel.pp_interleave"),
        ("lora.r", "lora.rank"),
        ("slurm.image", "slurm.container"),
        ("optim", "optimizer"),
    ],
)
def test_another_name_leads_to_the_key(typed, key):
    assert refusal("tiny", f"{typed}=1").endswith(f"did you mean {key}?")


def test_the_answers_name_only_keys_that_exist():
    known = {key for key, _ in all_keys()}
    tables = other_trainers._LACKING, other_trainers._KEYS, *other_trainers._VALUES.values()
    answers = " ".join(answer for table in tables for answer in table.values())
    named = set(re.findall(r"\b[a-z]+(?:\.\w+)+", answers)) - {"metrics.jsonl", "run.stop"}
    assert len(named) > 40 and not (named | other_trainers._VALUES.keys()) - known


def test_a_typo_of_a_key_is_not_taken_for_another_trainers():
    for key, _ in all_keys():
        for typo in key + "x", key[:-1], key[:-2] + key[-1]:
            answer = other_trainers.about_key(typo)
            assert not answer or key in answer or len(key.rpartition(".")[2]) <= 2, typo


@pytest.mark.parametrize(
    ("verb", "words"),
    [("serve", "serves no model"), ("dpo", "preferences"), ("fine-tune", "ithaca train"), ("trian", "No such command")],
)
def test_a_verb_is_answered_too(monkeypatch, capsys, verb, words):
    monkeypatch.setattr(sys, "argv", ["ithaca", verb, "tiny"])
    with pytest.raises(SystemExit) as stop:
        cli.main()
    assert stop.value.code == 2 and words in capsys.readouterr().err
