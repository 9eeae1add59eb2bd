"""The arithmetic that a step needs. Recomputation and padding are not counted, and attention only where it is done."""

import math

from ..models.architecture import Architecture


def parameter_count(model: Architecture) -> int:
    return sum(map(math.prod, model.parameter_shapes().values()))


def step_flops(model: Architecture, tokens: int, attended_pairs: int) -> int:
    """Forward and backward: 6 for each token and matmul parameter, 12 for each pair and attention feature."""
    query, kv = model.num_attention_heads * model.head_size, model.kv_heads * model.head_size
    block = model.hidden_size * (2 * query + 2 * kv + 3 * model.intermediate_size)
    matmul_parameters = model.num_hidden_layers * block + model.vocab_size * model.hidden_size
    return 6 * tokens * matmul_parameters + 12 * attended_pairs * query
