"""The kernels that a run will take, and their rates. It repeats the engine's choice without torch; a test compares."""

import math
from functools import cache, lru_cache
from importlib import metadata
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

from ...models.mixers.gated_delta import gated_deltas
from ...models.mixers.softmax import attentions
from ...models.spec import Mixer
from ..config.schema import Config
from .documents import Documents
from .hardware import Hardware

NAMES = {
    "flash4": "FlashAttention 4",
    "flash3": "FlashAttention 3",
    "cudnn": "cuDNN",
    "flash2": "FlashAttention 2",
    "torch": "torch's FlashAttention 2",
    "cpu": "torch's CPU kernel",
    "matmuls": "plain matmuls",
    "transformer_engine": "Transformer Engine",
    "torchao": "torchao",
}
LINEAR_NAMES = {"fla": "flash-linear-attention", "torch": "plain PyTorch"}
IN_THE_CONTAINER = frozenset({"flash4", "torchao", "fla"})
FLA_WIDEST_KEY = 256
NARROW_VALUES = 192, 128  # FlashAttention 3 and 4 take keys and values of these unequal widths.
CUDNN_SHORTEST, CUDNN_LEAST_SCORES = 2048, 2**28  # A smaller call goes to torch's kernel.
_AHEAD = {9: ["flash3", "flash4", "cudnn"], 10: ["flash4", "cudnn"], 11: ["flash4", "cudnn"]}


class Kernels(NamedTuple):
    attention: str  # It is a value of `kernels.attention`, or `auto` on a GPU of unknown generation.
    fp8: str | None  # It is None if the linears run at the rate of the run's dtype.
    linear_attention: str | None  # It is None if the model has none.
    narrow_values: bool  # Attention takes values that are narrower than its keys without padding them.


@cache
def installed_libraries() -> frozenset[str]:
    """Looks for their files. One that is broken counts too, since only importing it would tell."""
    distributions = {"flash4": "flash-attn-4", "flash2": "flash-attn", "fla": "fla-core"}
    modules = {"flash3": "flash_attn_interface", "transformer_engine": "transformer_engine", "torchao": "torchao"}
    found = {key for key, name in distributions.items() if any(metadata.distributions(name=name))}
    return frozenset(found | {key for key, name in modules.items() if find_spec(name)})


def choose_kernels(config: Config, hardware: Hardware, libraries: frozenset[str]) -> Kernels:
    """A kernel that the config names is taken to be installed where the job runs."""
    attention, fp8 = config.kernels.attention, config.kernels.fp8
    if fp8 == "auto":
        fp8 = "transformer_engine" if "transformer_engine" in libraries else "torchao"
    return Kernels(
        _fastest_attention(config, hardware, libraries) if attention == "auto" else attention,
        fp8 if hardware.fp8_tflops and fp8 not in ("off", "emulated") else None,
        _fastest_linear_attention(config, hardware, libraries) if gated_deltas(config.model.spec) else None,
        takes_narrow_values(config, hardware, libraries),
    )


def possible_linear_kernels(config: Config, device: str) -> list[str]:
    """Returns those that a run may take, depending on what is installed. The faster comes first."""
    if device != "cuda":
        return ["torch"]
    if (asked := config.kernels.linear_attention) != "auto":
        return [asked]
    suits = all(each.key_dim <= FLA_WIDEST_KEY for each in gated_deltas(config.model.spec))
    return ["fla", "torch"] if suits and config.train.dtype == "bf16" and not config.train.deterministic else ["torch"]


def _fastest_linear_attention(config: Config, hardware: Hardware, libraries: frozenset[str]) -> str:
    possible = possible_linear_kernels(config, hardware.device)
    return possible[0 if "fla" in libraries and (hardware.compute_capability or 8) >= 8 else -1]


def takes_narrow_values(config: Config, hardware: Hardware, libraries: frozenset[str]) -> bool:
    widths = {(each.qk_dim, each.head_dim) for each in attentions(config.model.spec) if each.head_dim < each.qk_dim}
    if not widths:
        return False
    asked, generation = config.kernels.attention, int(hardware.compute_capability or 0)
    kernel = _fastest_attention(config, hardware, libraries) if asked == "auto" else asked
    generations = {"flash3": (9,), "flash4": (9, 10, 11)}.get(kernel, ())
    return kernel == "matmuls" or (widths == {NARROW_VALUES} and generation in generations)


def _fastest_attention(config: Config, hardware: Hardware, libraries: frozenset[str]) -> str:
    capability, exact = hardware.compute_capability, config.train.deterministic
    widths = [(each.qk_dim, each.head_dim) for each in attentions(config.model.spec)]
    head_size, value_size = max(widths, default=(config.model.head_size,) * 2)
    if hardware.device == "cpu":
        return "cpu"
    if config.train.dtype != "bf16" or head_size % 8 or (capability or 8) < 8:
        return "matmuls"
    if capability is None:
        return "auto"
    generation = int(capability)
    is_special = head_size == 256 or (head_size, value_size) == NARROW_VALUES
    wide_flash4 = generation == 9 or (generation in (10, 11) and is_special)
    widest_heads = {
        "flash2": 256,
        "torch": 192 if capability in (8.6, 8.9, 12.0, 12.1) else 256,
        "cudnn": 0 if exact else 256 if capability == 9 else 128,
        "flash3": 0 if generation >= 10 else 192 if exact else 256,
        "flash4": 0 if generation < 9 or (exact and generation == 12) else 256 if wide_flash4 else 128,
    }
    in_order = (key for key in [*_AHEAD.get(generation, []), *widest_heads] if key in libraries | {"torch", "cudnn"})
    return next((key for key in in_order if head_size <= widest_heads[key]), "matmuls")


def cudnn_shortest(heads: float) -> int:
    """Returns the shortest document that cuDNN takes, in a call with so many query heads."""
    return max(CUDNN_SHORTEST, math.isqrt(int(CUDNN_LEAST_SCORES // heads)))


@lru_cache(maxsize=4096)
def attention_seconds(
    documents: Documents, mixer: Mixer, kernel: str, hardware: Hardware, dtype: str, heads_in_a_call: float, ring: int
) -> float:
    """Times one layer's attention over a mean sample, forward and backward, for all heads."""
    lengths = documents.lengths
    on_flash2 = np.full(len(lengths), kernel in ("flash2", "torch"))
    if kernel == "cudnn":
        # A ring cuts a document into chunks. cuDNN has plans for them only if the document is a whole sample.
        chunks = lengths // (2 * ring) if ring > 1 else lengths
        is_cut_anywhere = ring > 1 and len(lengths) > len(documents.samples)
        on_flash2 = (
            (chunks < cudnn_shortest(heads_in_a_call)) | (lengths > (mixer.window or math.inf)) | is_cut_anywhere
        )
    rates = hardware.attention_flops("fp32" if kernel == "matmuls" else dtype, lengths / ring, on_flash2)
    return float((documents.flops(mixer) / rates).sum()) / len(documents.samples)
