import itertools

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import corpora
from benchmarks.roofline import needed_flops
from ithaca.engine.config.load import load_config

SEQ_LEN = 12


def marks(*rows):
    return torch.tensor([[place in row for place in range(SEQ_LEN + 1)] for row in rows])


TOKENS = torch.zeros(2, SEQ_LEN + 1, dtype=torch.int64)
# Each has its rows, and then each document's inputs and targets.
CASES = {
    "whole": (corpora.Rows(TOKENS), [(12, 12), (12, 12)]),
    "windows": (corpora.Rows(TOKENS, marks([5], [12])), [(5, 4), (7, 7), (12, 11)]),
    "conversations": (
        corpora.Rows(TOKENS, marks([4, 10], [12]), marks([3, 7, 8, 9], [10, 11]), padded=True),
        [(4, 1), (6, 3), (12, 2)],
    ),
}


@pytest.mark.parametrize(("rows", "documents"), CASES.values(), ids=CASES)
def test_the_roofline_counts_what_torch_does_for_each_document_alone(rows, documents):
    ours = load_config("tiny").model
    sizes = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    config = transformers.LlamaConfig(**{key: getattr(ours, key) for key in (*sizes, "num_key_value_heads")})
    model = transformers.LlamaForCausalLM(config)
    with FlopCounterMode(display=False) as counter:
        for inputs, targets in documents:
            model(TOKENS[:1, :inputs], logits_to_keep=targets).logits.sum().backward()

    pairs = sum(len(list(itertools.combinations_with_replacement(range(inputs), 2))) for inputs, _ in documents)
    attention = 12 * pairs * config.hidden_size * config.num_hidden_layers  # Two matmuls forward, and four back.
    assert needed_flops(ours.spec, rows) == (counter.get_flop_counts()["Global"][torch.ops.aten.mm], attention)
    assert rows.real_tokens == sum(inputs for inputs, _ in documents)
