"""Tells for each value of the `kernels.*` keys why it cannot run here, or how it did in its self-test."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from ...models.attention.kernels import KERNELS, Kernel, Needs, candidates, choose_kernel, faster_kernel
from ...models.delta.kernels import DELTA_KERNELS, DeltaKernel, DeltaNeeds, unfit_for
from ...models.delta.self_test import self_test_linear_attention
from ...models.ops.fp8 import fp8_candidates
from ...models.ops.libraries import gpu_problem
from ...models.ops.norms import choose_norm
from ...models.self_test import self_test_attention, self_test_fp8, self_test_norm
from ...parallel_state.errors import Refusal
from ..config.execution import KernelsConfig
from ..optim.fused_adamw import choose_adam
from ..optim.self_test import self_test_adam
from ..runtime.slow_attention import SLOWDOWN
from .facts import Verdict

SOUND = "agrees with the reference"


class Trial(NamedTuple):
    skip_reason: str | None  # It tells why the back end cannot run here, if it cannot.
    self_test: Callable[[], str | None]


def judge_kernels(asked: KernelsConfig, needs: Needs, delta_needs: Sequence[DeltaNeeds] = ()) -> list[Verdict]:
    device, dtype = needs.device, needs.dtype

    def skip_reason(key: str, name: str, choose: Callable[..., object]) -> str | None:
        if name not in ("torch", getattr(asked, key)) and (problem := gpu_problem(device)):
            return problem  # This spares importing the library, which takes seconds.
        try:
            choose(name, device)
        except Refusal as refusal:
            return re.sub(r"^.*? cannot run here: |\. (Or set|Set) kernels\..*$", "", str(refusal))
        return None

    fp8_names = ["transformer_engine", "torchao"] + ["emulated"] * (asked.fp8 == "emulated")
    trials = {"attention": {each.key: _attention_trial(each, needs) for each in KERNELS}}
    if delta_needs:
        trials["linear_attention"] = {each.key: _delta_trial(each, delta_needs) for each in DELTA_KERNELS}
    for key, names, choose, self_test in (
        ("fp8", fp8_names, fp8_candidates, lambda name: self_test_fp8(name, device, dtype)),
        ("adam", ["torch", "apex"], choose_adam, lambda name: self_test_adam(name, device)),
        ("norm", ["torch", "apex"], choose_norm, lambda name: self_test_norm(name, device, dtype)),
    ):
        trials[key] = {name: Trial(skip_reason(key, name, choose), partial(self_test, name)) for name in names}
    allowed = {key: [getattr(asked, key)] for key in trials}
    if asked.attention == "auto":
        allowed["attention"] = [kernel.key for kernel in candidates("auto", needs)]
    if asked.linear_attention == "auto":
        allowed["linear_attention"] = [kernel.key for kernel in DELTA_KERNELS]
    if asked.fp8 == "auto":
        allowed["fp8"] = fp8_names
        with suppress(Refusal):
            allowed["fp8"] = fp8_candidates("auto", device)
    return [verdict for key in trials for verdict in _verdicts(key, trials[key], allowed[key])]


def _attention_trial(kernel: Kernel, needs: Needs) -> Trial:
    return Trial(_skip_reason(kernel, needs), partial(self_test_attention, kernel, needs))


def _skip_reason(kernel: Kernel, needs: Needs) -> str | None:
    if unfit := kernel.unfit(needs):
        return unfit
    missing = kernel.missing()
    if not (missing and kernel.install):
        return missing
    faster = faster_kernel(choose_kernel("auto", needs), needs)
    if faster and faster.key == kernel.key:
        missing += f". Without it, attention over short documents takes an estimated {SLOWDOWN}"
    return f"{missing}. It installs with `{kernel.install}`"


def _delta_trial(kernel: DeltaKernel, needs: Sequence[DeltaNeeds]) -> Trial:
    if not (reason := unfit_for(kernel, needs)) and (missing := kernel.missing()):
        reason = f"{missing}. Without it, linear attention is slow. It installs with `{kernel.install}`"
    return Trial(reason, partial(self_test_linear_attention, kernel, needs))


def _verdicts(key: str, trials: dict[str, Trial], allowed: list[str]) -> list[Verdict]:
    """`allowed` is what the config lets a run take, the preferred first."""
    faults = {name: self_test() for name, (skip_reason, self_test) in trials.items() if not skip_reason}
    chosen = next((name for name in allowed if name in faults and not faults[name]), None)
    return [
        Verdict(key, name, f"cannot run: {skip_reason}", wrong=name in allowed and not chosen)
        if skip_reason
        else Verdict(key, name, faults[name] or SOUND, chosen=name == chosen, wrong=bool(faults[name]))
        for name, (skip_reason, _) in trials.items()
    ]
