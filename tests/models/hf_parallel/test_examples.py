"""The scripts in examples/, as they are, against the stock libraries on one process."""

import contextlib
import importlib.util
import io
import json
import random
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader, DistributedSampler

import ithaca.models
from tests.models.hf_parallel.helpers import assert_same_steps, gradients, loud_model, stock_step

EXAMPLES = Path(__file__).parents[3] / "examples"
BATCHES_A_STEP = 4


def write_files(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ["<pad>", "<eos>", *(f"w{i}" for i in range(99))]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>", pad_token="<pad>").save_pretrained(folder)
    loud_model().save_pretrained(folder)
    rng = random.Random(0)
    with (folder / "data.jsonl").open("w") as file:
        # In each example's order, long prompts leave some rank no target. TRL packs these into six rows.
        for prompt, answer in zip([54, 3, 27, 39, 40, 12, 20, 15, 47, 1, 33, 5], [2, 4, 5, 8, 1, 5] * 2, strict=True):
            prompt, answer = (" ".join(rng.choices(words[2:], k=count)) for count in (prompt, answer))
            print(json.dumps({"prompt": prompt, "completion": f" {answer}"}), file=file)


@pytest.fixture(scope="module")
def folder(on_ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    on_ranks(1, write_files, folder)
    return folder


def run_example(name, folder, options):
    """Each step's loss and gradients, the logged gradient norms, and each share's count of targets and of documents."""
    grads, shares, printed, split = [], [], io.StringIO(), ithaca.models.SequenceParallel.split

    def watched_split(*args):
        share = split(*args)
        starts = (share["position_ids"] == 0) & share["attention_mask"].bool()
        shares.append((int((share["shift_labels"] != -100).sum()), int(starts.sum())))
        return share

    def keep_gradients(optimizer, *_):
        if type(optimizer) is torch.optim.AdamW:
            grads.append(gradients(p for group in optimizer.param_groups for p in group["params"]))

    if name == "deepspeed_loop":
        watch_deepspeed(grads)
    else:
        register_optimizer_step_pre_hook(keep_gradients)
    sys.path.insert(0, str(EXAMPLES))
    sys.argv = [name, str(folder), str(folder / "data.jsonl"), *options]
    with (
        mock.patch.object(ithaca.models.SequenceParallel, "split", watched_split),
        mock.patch.object(dist, "destroy_process_group"),
        contextlib.redirect_stdout(printed),
    ):
        names = runpy.run_path(str(EXAMPLES / f"{name}.py"))
    logs = [log for log in names["trainer"].state.log_history if "loss" in log] if "trainer" in names else []
    losses = [float(line[5:]) for line in printed.getvalue().splitlines() if line.startswith("loss ")]
    steps = list(zip(losses or [log["loss"] for log in logs], grads, strict=False))
    return steps, [log["grad_norm"] for log in logs], shares


def watch_deepspeed(grads):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = (
        False  # a faster all-reduce, which takes a minute to compile
    )
    step = deepspeed.DeepSpeedEngine.step

    def watched_step(engine):
        if engine.is_gradient_accumulation_boundary():
            grads.append([deepspeed.utils.safe_get_full_grad(p).clone() for p in engine.module.parameters()])
        step(engine)

    deepspeed.DeepSpeedEngine.step = watched_step


class WithoutIthaca:
    def __init__(self, sp, ring, **arguments):
        super().__init__(**arguments)


def stock_trainer(name, folder):
    ithaca.models.SequenceParallelMixin = WithoutIthaca
    return run_example(name, folder, ["--accumulate", str(BATCHES_A_STEP)])[:2]


def stock_loop(name, folder, dp=1):
    from transformers import AutoModelForCausalLM, DataCollatorWithFlattening

    data = runpy.run_path(str(EXAMPLES / "answers.py"))["load_answers"](folder / "data.jsonl", folder)
    model, steps = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager"), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
    if name == "deepspeed_loop":
        order, size = {"sampler": DistributedSampler(data, 1, 0)}, 2
    else:
        order, size = {"shuffle": True, "generator": torch.Generator().manual_seed(0)}, BATCHES_A_STEP
    batches = list(DataLoader(data, batch_size=2, collate_fn=DataCollatorWithFlattening(), **order))
    for first in range(0, len(batches), size):
        steps.append(stock_step(model, batches[first : first + size]))
        optimizer.step()
    return steps, []


def assert_example_matches(on_ranks, folder, expected, name, ranks, options):
    results = on_ranks(ranks, run_example, name, folder, options.split())
    steps, norms, _ = results[0]
    assert len(steps) > 1
    assert_same_steps(steps, expected[0])
    assert norms == pytest.approx(expected[1], rel=1e-4)  # clipping would hide a constant factor
    shares = [share for *_, own in results for share in own]
    assert any(targets == 0 for targets, _ in shares), "some rank should have had no target"
    assert sum(starts for _, starts in shares) > len(shares) / 2, "some batch should have had several documents"


@pytest.mark.parametrize(
    ("name", "stock", "jobs"),
    [
        (
            "accelerate_loop",
            stock_loop,
            [(2, "--sp 2 --accumulate 4"), (4, "--sp 2 --accumulate 2"), (4, "--sp 2 --accumulate 2 --fsdp")],
        ),
        ("hf_trainer", stock_trainer, [(2, "--ring 2 --accumulate 4"), (4, "--sp 2 --accumulate 2")]),
        ("trl_sft", stock_trainer, [(2, "--sp 2 --accumulate 4"), (4, "--sp 2 --accumulate 2")]),
    ],
    ids=["accelerate", "trainer", "trl"],
)
def test_an_example_trains_as_the_stock_library_does_on_one_process(on_ranks, folder, name, stock, jobs):
    (expected,) = on_ranks(1, stock, name, folder)
    for ranks, options in jobs:
        assert_example_matches(on_ranks, folder, expected, name, ranks, options)


@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="DeepSpeed is not installed")
def test_so_does_the_loop_under_zero_3(on_ranks, folder):
    (expected,) = on_ranks(1, stock_loop, "deepspeed_loop", folder)
    assert_example_matches(on_ranks, folder, expected, "deepspeed_loop", 2, "--sp 2 --accumulate 2")
    assert_example_matches(on_ranks, folder, expected, "deepspeed_loop", 4, "--sp 2 --accumulate 1")
