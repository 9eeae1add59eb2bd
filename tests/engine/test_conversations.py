"""From a file of conversations to the loss and gradients of Transformers, which runs each by itself."""

import pytest
import torch

from ithaca.engine.data import open_samples
from tests import oracle
from tests.engine.data.chat_helpers import published, turns, write_records, write_tokenizer
from tests.ranks import run_ranks

# In bytes, with the EOS, these are 6+3, 4+1 and 11+7 tokens of prompt and answer.
COMPLETIONS = [("Hello?", "Hi"), ("Bye!", "<|endoftext|>"), ("Sky colour?", "Azure.")]
CHATS = [turns("Say yes", "yes", "again", "yes"), turns("The sky is " * 12, "blue")]


def rank_steps(cases):
    return [oracle.rank_steps(config, oracle.loud_weights(config), samples) for config, samples in cases]


def assert_learns(labelled, data):
    """One row holds them all."""
    sections = {"model": {"vocab_size": 320}, "data": data, "train": {"steps": 1, "global_batch": 1, "micro_batch": 1}}
    configs = [oracle.make_config(parallel={axis: 2}, **sections) for axis in ("sp", "ring")]
    model, parameters = oracle.reference_model(configs[0], oracle.loud_weights(configs[0]))
    count, loss = sum(label != -100 for _, labels in labelled for label in labels), 0
    for ids, labels in labelled:
        loss += model(torch.tensor([ids]), labels=torch.tensor([labels]), num_items_in_batch=count).loss
    loss.backward()
    sample = open_samples(configs[0])[0]
    assert sample.learned.sum() == count
    for by_rank in zip(*run_ranks(2, rank_steps, [(config, [sample]) for config in configs]), strict=True):
        (step,) = oracle.joined_steps(by_rank)
        assert step.loss == pytest.approx(loss.item(), rel=0, abs=oracle.LOSS_TOLERANCE)
        for name, parameter in parameters.items():
            assert oracle.relative_error(step.grads[name], parameter.grad) <= oracle.GRADIENT_TOLERANCE, name
    return count


def test_packing_keeps_the_answer_mask(tmp_path):
    records = [{"prompt": prompt, "completion": completion} for prompt, completion in COMPLETIONS]
    pairs = [([*p.encode()], [*c.removesuffix("<|endoftext|>").encode(), 256]) for p, c in COMPLETIONS]
    labelled = [(prompt + answer, [-100] * len(prompt) + answer) for prompt, answer in pairs]
    data = {"train": write_records(tmp_path / "a.jsonl", records), "tokenizer": "bytes", "seq_len": 32}
    assert assert_learns(labelled, data) == 11


def test_chats_in_a_row_so_long_that_a_rank_has_no_target(tmp_path):
    tokenizer, labelled = write_tokenizer(tmp_path, "smollm2"), []
    with open(published("smollm2_training")) as file:
        marked = file.read()
    for chat in CHATS:
        found = tokenizer.apply_chat_template(chat, chat_template=marked, return_assistant_tokens_mask=True)
        ids = found["input_ids"]
        labelled.append(
            (ids, [i if learned else -100 for i, learned in zip(ids, found["assistant_masks"], strict=True)])
        )
    file = write_records(tmp_path / "a.jsonl", [{"messages": chat} for chat in CHATS])
    assert_learns(
        labelled, {"train": file, "tokenizer": str(tmp_path), "seq_len": 2 * sum(len(i) for i, _ in labelled)}
    )
