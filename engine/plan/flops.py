"""The arithmetic that a step needs. Recomputation and padding are not counted, and attention only where it is done."""

import math
from collections import Counter

from ...models.architecture import Architecture, attended_pairs
from ..config.schema import Config


def parameter_count(model: Architecture) -> int:
    return sum(map(math.prod, model.parameter_shapes().values()))


def trained_count(config: Config) -> int:
    return sum(map(math.prod, config.trained_shapes().values()))


def document_pairs(model: Architecture, length: int) -> int:
    """Counts the (query, key) pairs of one document, over all layers."""
    full = Counter(model.layer_types)["full_attention"]
    windowed = model.num_hidden_layers - full
    return full * attended_pairs(length, None) + windowed * attended_pairs(length, model.sliding_window)


def step_flops(config: Config, tokens: int, pairs: int) -> int:
    """Forward and backward: 6 a token and matmul parameter, or 4 if it is frozen; 12 a pair and attention feature."""
    model, lora = config.model, config.lora
    query, kv = model.num_attention_heads * model.head_size, model.kv_heads * model.head_size
    block = model.hidden_size * (2 * query + 2 * kv + 3 * model.intermediate_size)
    matmuls = model.num_hidden_layers * block + model.vocab_size * model.hidden_size
    a_token = 4 * matmuls + 6 * trained_count(config) if lora.rank else 6 * matmuls
    return tokens * a_token + 12 * pairs * query
