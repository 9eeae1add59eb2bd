import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

from benchmarks import corpora
from benchmarks.blend import write_skewed
from benchmarks.contenders.common import hf_loss
from benchmarks.contenders.documents import attend_by_document
from ithaca.engine.data.indexed import HEADER


def test_the_skewed_windows_have_as_many_boundaries_as_the_skewed_corpus(tmp_path):
    write_skewed(tmp_path / "corpus", 2**27)
    index = (tmp_path / "corpus.idx").read_bytes()
    lengths = np.frombuffer(index, "<i4", HEADER.unpack_from(index)[3], HEADER.size)
    windows = next(corpora.skewed(2, 200, 8192)).starts
    assert not windows[:, 0].any()
    assert windows.float().mean() == pytest.approx(1 / lengths.mean(), rel=0.2)
    within_one_document = np.maximum(lengths - 8192, 0).sum() / lengths.sum()
    assert (~windows.any(dim=1)).float().mean() == pytest.approx(within_one_document, abs=0.1)


def test_conversations_fill_their_rows_and_a_quarter_is_learned():
    epoch = corpora.epoch_of_conversations(100, 8, 1024)
    real = sum(rows.real_tokens for rows in epoch)
    assert sum(int(rows.learned.sum()) for rows in epoch) / real == pytest.approx(0.25, abs=0.01)
    assert real > 0.99 * len(epoch) * 8 * 1024
    assert real == sum(int(row.nonzero().max()) + 1 for rows in epoch for row in rows.learned)


@pytest.mark.parametrize("attention", ["sdpa", "by_document"])
def test_a_peer_learns_from_packed_rows_what_it_does_from_each_conversation_alone(attention):
    transformers.AttentionInterface.register("by_document", attend_by_document)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=2, initializer_range=0.5, **sizes)
    model, rows = transformers.LlamaForCausalLM(config).double(), next(corpora.conversations(50, 3, 64))

    losses = []
    for tokens, starts, learned in zip(rows.tokens, rows.starts, rows.learned, strict=True):
        for start, stop in itertools.pairwise([0, *starts.nonzero()[:, 0]]):
            logits = model(tokens[None, start : stop - 1]).logits[0]
            losses.append(
                F.cross_entropy(logits, tokens[start + 1 : stop], reduction="none")[learned[start + 1 : stop]]
            )
    assert len(losses) > len(rows.tokens)

    model.set_attn_implementation(attention)
    expected, found = torch.cat(losses).mean(), hf_loss(model, rows.for_transformers())
    assert found.item() == pytest.approx(expected.item(), rel=1e-6)
    gradients = [torch.autograd.grad(loss, list(model.parameters())) for loss in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)
