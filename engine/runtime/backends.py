"""Which library computes what. On a GPU each must first agree with a plain reference, and `auto` tries the next."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch

from ...models.attention.kernels import Kernel, Needs, candidates
from ...models.delta.kernels import DeltaKernel, DeltaNeeds, delta_candidates
from ...models.delta.self_test import self_test_linear_attention
from ...models.ffn.experts import experts_in
from ...models.mixers.gated_delta import gated_deltas
from ...models.mixers.softmax import attentions
from ...models.ops.fp8 import fp8_candidates
from ...models.ops.libraries import capability
from ...models.ops.norms import choose_norm
from ...models.self_test import (
    self_test_attention,
    self_test_experts,
    self_test_fp8,
    self_test_main_grad,
    self_test_norm,
)
from ...parallel_state.errors import Refusal
from ..config.schema import Config
from ..optim.fused_adamw import choose_adam
from ..optim.self_test import self_test_adam

T = TypeVar("T")


@dataclass(frozen=True)
class Backends:
    attention: Kernel
    fp8: str = "off"
    norm: str = "torch"
    adam: str = "torch"
    passed_over: list[str] = field(default_factory=list)  # It says how each rejected back end disagreed.
    linear_attention: DeltaKernel | None = None  # It is None for a model without such layers.

    def __str__(self) -> str:
        others = {"FP8": self.fp8, "RMSNorm": self.norm, "AdamW": self.adam}
        named = [f"{part}: {library}" for part, library in others.items() if library not in ("off", "torch")]
        linear = [f"linear attention: {self.linear_attention.name}"] if self.linear_attention else []
        return ", ".join([self.attention.name, *linear, *named])


def needs_of(config: Config, device: torch.device, dtype: torch.dtype) -> Needs:
    used = attentions(config.model.spec)
    head_size = max((each.qk_dim for each in used), default=config.model.head_size)
    value_size = next((each.head_dim for each in used if each.head_dim < each.qk_dim == head_size), None)
    return Needs(device, dtype, head_size, any(each.window for each in used), config.train.deterministic, value_size)


def delta_needs_of(config: Config, device: torch.device, dtype: torch.dtype, head_groups: int = 1) -> list[DeltaNeeds]:
    """Returns the distinct needs of the model's linear attentions, with the heads of a usual call."""
    tp, sp, found = config.parallel.tp, config.parallel.sp, []
    for each in gated_deltas(config.model.spec):
        heads = math.ceil(each.num_heads / (tp * sp * head_groups))
        widths = each.values_per_key, each.key_dim, each.value_dim
        found.append(DeltaNeeds(device, dtype, heads, *widths, config.parallel.ring > 1, config.train.deterministic))
    return list(dict.fromkeys(found))


def choose_backends(
    config: Config, device: torch.device, dtype: torch.dtype, self_test: bool, head_groups: int = 1
) -> Backends:
    asked, needs, passed_over = config.kernels, needs_of(config, device, dtype), []

    def first_sound(key: str, options: Sequence[T], test: Callable[[T], str | None]) -> T:
        problems = []
        for option in options:
            if not self_test or option == "off" or not (problem := test(option)):
                passed_over.extend(problems)
                return option
            problems.append(problem)
        raise Refusal(
            f"kernels.{key}={getattr(asked, key)} failed its check on {device}: {' '.join(problems)} "
            "Choose another, or reinstall its library; `ithaca doctor` shows which ones work here."
        )

    if self_test and (problem := self_test_main_grad(device, dtype)):
        raise Refusal(f"{problem} Install another release of torch, or set train.dtype=fp32.")
    attention, fp8 = candidates(asked.attention, needs), fp8_candidates(asked.fp8, device)
    has_experts = bool(experts_in(config.model.spec))
    if has_experts and asked.fp8 not in ("off", "emulated") and capability(device)[0] != 9:  # It may trap elsewhere.
        raise Refusal(
            f"kernels.fp8={asked.fp8} runs experts only on Hopper GPUs, such as the H100. Set kernels.fp8=off."
        )
    norm, adam = [choose_norm(asked.norm, device)], [choose_adam(asked.adam, device)]
    linear = None
    if delta_needs := delta_needs_of(config, device, dtype, head_groups):
        options = delta_candidates(asked.linear_attention, delta_needs)
        linear = first_sound("linear_attention", options, lambda each: self_test_linear_attention(each, delta_needs))
    backends = Backends(
        attention=first_sound("attention", attention, lambda kernel: self_test_attention(kernel, needs)),
        fp8=first_sound("fp8", fp8, lambda backend: self_test_fp8(backend, device, dtype)),
        norm=first_sound("norm", norm, lambda backend: self_test_norm(backend, device, dtype)),
        adam=first_sound("adam", adam, lambda backend: self_test_adam(backend, device)),
        passed_over=passed_over,
        linear_attention=linear,
    )
    if self_test and has_experts and (problem := self_test_experts(backends.fp8, device, dtype)):
        way_out = "train.dtype=fp32" if backends.fp8 == "off" else "kernels.fp8=off"
        raise Refusal(f"{problem} Install another release of torch, or set {way_out}.")
    return backends
