import pytest
import torch
import transformers

from benchmarks.contenders.common import hf_loss
from benchmarks.contenders.tiled_loss import use_tiled_loss
from benchmarks.corpora import IGNORED, conversations, uniform


@pytest.mark.parametrize(("corpus", "learned_only"), [(uniform, False), (conversations, False), (conversations, True)])
@pytest.mark.parametrize("tied", [False, True])
def test_the_peer_computes_the_same_with_its_loss_in_tiles(tied, corpus, learned_only):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, tie_word_embeddings=tied, **sizes))
    batch = next(corpus(50, 2, 23)).for_transformers()
    batch["num_items_in_batch"] = (batch["shift_labels"] != IGNORED).sum()

    def loss_and_gradients():
        loss = hf_loss(model, batch) / 3
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    expected = loss_and_gradients()
    use_tiled_loss(model, 5, compile=False, learned_only=learned_only)
    model.lm_head.forward = None  # the whole logits must not be made
    torch.testing.assert_close(loss_and_gradients(), expected, atol=1e-7, rtol=1e-5)
