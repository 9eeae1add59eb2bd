"""Tests a layout against one rank, on the run's own first batch, weights, dtype and kernels."""

import gc
import math
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from ...parallel_state.errors import Failure
from ..checkpoint.reader import open_together
from ..config.schema import Config
from ..data import open_samples
from ..job.job import Job
from ..job.report import show
from ..job.team import Team
from ..runtime.out_of_memory import explained_out_of_memory
from ..runtime.setup import Runtime, start_runtime
from ..runtime.summary import summary
from ..weights.inheritance import inherit
from ..weights.source import ResumeSource
from .cut import cut_to_fit
from .gradients import Result, on_one_rank, on_the_layout, precision_of
from .picks import differing_share

LOSS_TOLERANCE, GRADIENT_TOLERANCE = 5e-6, 1e-4  # They hold in fp32.
ALLOWANCE = 2  # In bf16 or FP8, the error may be this many times one rank's own error against fp32.
STANDARD_ERRORS = 2  # The loss may be off by this many, since one rank's own error can be small by luck.
BF16_ROUNDING, FP8_ROUNDING = 2**-8, 2**-4
PICKS, PICKS_TOLERANCE = "the share of tokens with other experts", 1e-3  # In fp32, near ties are far rarer than that.


def verify(config: Config, job: Job) -> None:
    """Prints the worst differences, and raises a `Failure` if one is beyond its tolerance. All ranks call it."""

    def say(text: str) -> None:
        if job.rank == 0:
            show(text)

    with job.long_phase("verifying"):
        team = Team(job.host_group, job.tick)
        config, inherited = inherit(config, team, "init")
        runtime = start_runtime(config, job)
        resume_source = ResumeSource.find(config, None, lambda path: open_together(Path(path), team, say))
        resume_source.check_base(team)
        small, cuts = cut_to_fit(config, runtime.groups.layout, runtime.plan.usable_bytes)
        for label, text in summary(config, runtime, config.timetable()).items():
            say(f"{label:>8}  {text}")
        for line in inherited:
            say(line)
        if cuts:
            say(f"Cut for the check: {', '.join(cuts)}.")
        resume_source, samples = replace(resume_source, config=small), open_samples(small, team=team)
        with explained_out_of_memory(config, runtime):
            result = on_the_layout(resume_source, samples, runtime, job)
        gc.collect()  # The trainer has cycles, and the reference is sized for a device that they have left.
        if job.device.type == "cuda":
            torch.cuda.empty_cache()  # Rank 0 may share this GPU.
        if job.rank == 0:
            one_rank = partial(on_one_rank, resume_source, samples, runtime, job, result.picks)
            reference = one_rank(as_the_run=False)
            limits = dict.fromkeys(reference.grads, GRADIENT_TOLERANCE)
            limits |= {"loss": LOSS_TOLERANCE, PICKS: PICKS_TOLERANCE}
            if precision_of(runtime) != "fp32":
                limits = _rounded_limits(one_rank(as_the_run=True), reference, runtime, small.step_tokens)
            _judge(result, reference, limits, runtime, config.optimizer.name)


def _judge(result: Result, reference: Result, limits: dict[str, float], runtime: Runtime, optimizer: str) -> None:
    errors = result.errors(reference)
    show(f"{runtime.groups.layout} in {precision_of(runtime)} against one rank in fp32: {_worst(errors)}")
    if result.picks:
        errors[PICKS] = differing_share(result.picks, reference.picks)
        show(f"One rank used this layout's experts. By itself it picks others for {errors[PICKS]:.2%} of the tokens.")
    if updates := result.update_errors:
        show(f"{optimizer} against one rank: the worst update differs by {max(updates.values()):.1e}")
        errors, limits = errors | updates, limits | dict.fromkeys(updates, GRADIENT_TOLERANCE)
    if beyond := [name for name, error in errors.items() if not error <= limits[name]]:
        listed = "; ".join(f"{name} {errors[name]:.1e} > {limits[name]:.1e}" for name in beyond[:5])
        raise Failure(
            f"this layout does not agree with one rank in {len(beyond)} figures: {listed}. Do not train on it. "
            "If the run has a plugin, look there first."
        )
    show(f"OK: the loss, {result.loss:.6f}, and all {len(result.grads)} gradients agree.")


def _rounded_limits(rounded: Result, reference: Result, runtime: Runtime, tokens: int) -> dict[str, float]:
    """Takes the limits from the errors of one rank in the run's precision, and prints the worst of those.

    One rank's error in a scalar or a short vector can be near zero by luck, so those have floors.
    """
    yardstick = rounded.errors(reference)
    show(f"The yardstick, one rank in {precision_of(runtime)} against fp32: {_worst(yardstick)}")
    worst = max(yardstick[name] for name in reference.grads)
    usual = {name: yardstick[name] if grad.dim() > 1 else worst for name, grad in reference.grads.items()}
    rounding = BF16_ROUNDING if runtime.backends.fp8 == "off" else FP8_ROUNDING
    if_independent = rounding * reference.loss / math.sqrt(tokens)
    usual["loss"] = max(yardstick["loss"], if_independent, STANDARD_ERRORS * rounded.standard_error(reference))
    limits = {name: ALLOWANCE * error for name, error in usual.items()}
    if rounded.picks:  # A count of rare events has a deviation of its root.
        share, cases = differing_share(rounded.picks, reference.picks), len(rounded.picks) * tokens
        limits[PICKS] = PICKS_TOLERANCE + ALLOWANCE * (share + STANDARD_ERRORS * math.sqrt(share * cases + 1) / cases)
    return limits


def _worst(errors: dict[str, float]) -> str:
    name = max((name for name in errors if name != "loss"), key=lambda name: (math.isnan(errors[name]), errors[name]))
    return f"loss differs by {errors['loss']:.1e}, worst gradient by {errors[name]:.1e} ({name})"
