"""The two functions that go into Transformers' registries, and the models that they cannot serve.

They hold no state. The groups and the documents travel with the batch, as a keyword that the model hands down to its
attention, so a recomputed layer sees what it saw the first time and two models never meet.
"""

import inspect
import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...parallel_state.errors import Refusal
from ...parallel_state.manager import ProcessGroupManager
from ..attention.heads import Heads
from ..attention.kernels import Matmuls, Needs
from ..attention.masks import RingPlan
from ..attention.softmax import Attention
from ..self_test import self_tested_kernel

NAME, KEYWORD = "ithaca", "ithaca_documents"

# What a layer may ask of its attention that the kernels cannot give, by its keyword.
_BEYOND_THE_KERNELS = {
    "softcap": "soft-capped scores",
    "s_aux": "attention sinks",
    "sinks": "attention sinks",
    "position_bias": "a position bias",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
    "dropout": "attention dropout (set it to 0 in the model's config)",
    "output_attentions": "attention weights (leave output_attentions off)",
}
_ONE_RANK = 'To run it on one rank, as for `generate`, call `model.set_attn_implementation("sdpa")`.'


class Documents:
    """One batch's boundaries over one group. It is no dataclass, so that DDP and FSDP pass it through untouched."""

    def __init__(self, cu_seqlens: Sequence[int], groups: ProcessGroupManager, ring_mode: str) -> None:
        self._cu_seqlens, self._sp, self._ring, self._ring_mode = cu_seqlens, groups.sp, groups.ring, ring_mode
        self._plans: dict[int | None, RingPlan] = {}
        self.own_tokens = cu_seqlens[-1] // (groups.sp.size * groups.ring.size)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        if window not in self._plans:
            self._plans[window] = RingPlan(self._cu_seqlens, window, self._ring.size, self._ring.rank)
        needs = Needs(q.device, q.dtype, q.shape[2], window is not None, torch.are_deterministic_algorithms_enabled())
        heads, kernel = Heads(range(q.shape[1]), q.shape[1] // k.shape[1]), self_tested_kernel(needs)
        if isinstance(kernel, Matmuls):
            warnings.warn(f"No fused attention kernel takes {q.dtype} here, so it is slow. Use bf16.", stacklevel=1)
        with torch.autocast(q.device.type, enabled=False):
            return Attention(heads, kernel, self._sp, self._ring, self._ring_mode)(q, k, v, self._plans[window])


class _Window:
    """Stands where a layer's mask would. Not every model names its window to the attention, but all do to the mask."""

    def __init__(self, size: int | None) -> None:
        self.size = size


def _mask(local_size: int | None = None, use_vmap: bool = False, **_: Any) -> _Window | None:
    """`use_vmap` says that the model has laid a pattern of its own over the mask."""
    return None if use_vmap else _Window(local_size)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, head_size], and returns [1, tokens, heads, head_size]."""
    layer, documents = type(module).__name__, options.get(KEYWORD)
    if documents is None:
        raise Refusal(
            f"{layer} got no `{KEYWORD}`. Call the model with all the keys of a batch from `SequenceParallel`; "
            f"a model that does not hand its keywords down cannot be split. {_ONE_RANK}"
        )
    causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    asked = [what for name, what in _BEYOND_THE_KERNELS.items() if _is_set(options.get(name))]
    faults = {
        "attention that is not causal": not causal,
        "a mask other than a causal one or a sliding window": not isinstance(attention_mask, _Window),
        "a KV cache, or tokens beyond the batch's": {query.shape[2], key.shape[2]} != {documents.own_tokens},
        "values of another size than its keys": key.shape != value.shape,
    }
    if asked := asked + [what for what, found in faults.items() if found]:
        raise Refusal(f"{layer} uses {' and '.join(asked)}, which sequence parallelism cannot give. {_ONE_RANK}")
    assert isinstance(attention_mask, _Window)
    factor = 1 if scaling is None else scaling * query.shape[3] ** 0.5  # The kernels divide by that root.
    if not math.isclose(factor, 1):
        query = query * factor
    # Under autocast the rotary tables leave queries and keys in fp32.
    q, k, v = (x[0].transpose(0, 1).to(value.dtype).contiguous() for x in (query, key, value))
    return documents.attend(q, k, v, attention_mask.size)[None], None


def _is_set(option: Any) -> bool:
    return isinstance(option, Tensor) or bool(option)


def install(model: Any) -> None:
    try:
        from transformers import AttentionInterface, AttentionMaskInterface
    except ImportError:
        raise Refusal('Transformers is not installed. In the checkout, run `pip install -e ".[hf]"`.') from None
    if not hasattr(model, "set_attn_implementation"):
        raise Refusal(f"{type(model).__name__} is no Transformers model. Pass the model before anything wraps it.")
    if faults := _beyond_attention(model):
        raise Refusal(f"{type(model).__name__} cannot be split along the sequence: {'; '.join(faults)}.")
    AttentionInterface.register(NAME, _attention)
    AttentionMaskInterface.register(NAME, _mask)
    model.set_attn_implementation(NAME)
    if not installed(model):
        raise Refusal(f"{type(model).__name__} does not use Transformers' attention registry, so it cannot be split.")


def installed(model: Any) -> bool:
    return model.config.get_text_config()._attn_implementation == NAME


def _beyond_attention(model: Any) -> list[str]:
    """Returns the ways in which a model looks along the sequence outside its attention function."""
    config = model.config.get_text_config()
    layers = set(getattr(config, "layer_types", None) or []) - {"full_attention", "sliding_attention"}
    rope = getattr(config, "rope_parameters", None) or {}
    ropes = {str(each.get("rope_type")) for each in (rope, *rope.values()) if isinstance(each, dict)}
    by_length = sorted(kind for kind in ropes if kind == "longrope" or "dynamic" in kind)
    forward = (model.get_base_model() if hasattr(model, "get_base_model") else model).forward  # PEFT wraps the model.
    convolves = any(isinstance(module, nn.Conv1d) for module in model.modules())
    balances = getattr(config, "output_router_logits", False)
    faults = {
        "it takes no position_ids": "position_ids" not in inspect.signature(forward).parameters,
        f"it has layers of type {sorted(layers)}": layers,
        "it has recurrent or convolutional layers": convolves or getattr(model, "_is_stateful", False),
        "it is an encoder-decoder": model.config.is_encoder_decoder,
        f"its rope_type {by_length} follows the last position, which differs by rank (yarn does not)": by_length,
        "its router's loss needs all tokens (set output_router_logits=False)": balances,
    }
    return [fault for fault, found in faults.items() if found]
