"""What real ranks send around the ring, in a step on one document."""

from benchmarks.linear import ring_bytes

from .reference import DEEPSEEK, QWEN


def test_linear_layers_send_the_same_at_any_length():
    model = QWEN | {"num_hidden_layers": 1}
    assert ring_bytes(model, 64) == ring_bytes(model, 640) > 0


def test_latent_attention_sends_the_latent_and_not_the_keys():
    """The busier rank sends all its 32 tokens in each pass, and the gradients of half of the other's."""
    model = DEEPSEEK | {"num_hidden_layers": 1}
    a_token = 4 * (model["kv_lora_rank"] + model["qk_rope_head_dim"])
    assert ring_bytes(model, 64) == (2 * 32 + 16) * a_token
