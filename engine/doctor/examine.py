"""Runs `ithaca doctor` on each rank. Rank 0 shows each section as soon as it is known, in case the next one hangs."""

import shlex
from pathlib import Path

import torch.distributed as dist

from ...models.attention.kernels import Needs, choose_kernel
from ...parallel_state.errors import Failure, Refusal
from ...parallel_state.manager import ProcessGroupManager
from ..cluster.health import check_health
from ..config.schema import Config
from ..job.job import Job
from ..job.nccl import configure_nccl, ranks_per_gpu
from ..job.report import show
from ..runtime.backends import delta_needs_of, needs_of
from ..runtime.setup import DTYPES, be_deterministic, compiler_problem, computes_bf16
from . import findings, rates, report
from .facts import Facts, Machine, Verdict, ranks_by_node
from .hardware_file import check_target, write_hardware
from .kernels import judge_kernels
from .links import measure_axes, measure_links
from .machine import describe_machine
from .nccl_log import own_transports


def examine(config: Config, job: Job, output: Path | None = None) -> list[Facts]:
    """All ranks call it together. A kernel that is wrong, or asked for and unusable, is a `Failure` at the end."""

    def show_once(text: str) -> None:
        if job.rank == 0:
            show(text, end="")

    configure_nccl(job, deterministic=config.train.deterministic, share_gpus=config.run.share_gpus)
    if output and (sharers := ranks_per_gpu(job, config.run.share_gpus)) > 1:
        raise Refusal(
            f"--output needs a GPU's own rates, but with run.share_gpus=true {sharers} ranks share one. "
            "Start one rank for each GPU."
        )
    if output and job.rank == 0:
        check_target(output)
    machines = job.from_all(describe_machine(job.device), Machine)
    show_once(report.machines_text(machines))
    check_health(job)

    bf16 = all(job.from_all(computes_bf16(job.device)))
    dtype = ("bf16" if bf16 else "fp32") if config.train.dtype == "auto" else config.train.dtype
    needs = needs_of(config, job.device, DTYPES[dtype])
    if needs.deterministic:
        be_deterministic()
    with job.long_phase("testing the kernels"):
        verdicts = judge_kernels(config.kernels, needs, delta_needs_of(config, job.device, needs.dtype))
    by_rank = job.from_all(verdicts, list[Verdict])
    show_once("\n" + report.kernels_text(by_rank, _needs_text(needs, dtype)))

    groups = ProcessGroupManager(config.parallel.layout(job.world_size), job.device, job.backstop)
    own = Facts(
        machine=machines[job.rank],
        verdicts=verdicts,
        dtype=dtype,
        rates=_measure_device(needs, bf16, verdicts, job),
        collectives=measure_axes(groups, config.parallel.ring_mode, job),
        links=measure_links(list(ranks_by_node(machines).values()), groups.world, job),
        transports=own_transports() if job.device.type == "cuda" else None,
    )
    facts = job.from_all(own, Facts)
    with job.long_phase("trying the compiler"):
        compiles = config.train.compile is True or (config.train.compile == "auto" and job.device.type == "cuda")
        problems = job.from_all(compiler_problem(job.device) if compiles else None)
    if job.rank == 0:
        show_once(report.rates_text(facts))
        _conclude(facts, [f"on rank {rank}, {why}" for rank, why in enumerate(problems) if why][:1], output)
    return facts


def _needs_text(needs: Needs, dtype: str) -> str:
    text = f"{dtype}, heads of {needs.head_size}" + f", values of {needs.value_size}" * bool(needs.value_size)
    return text + ", a window" * needs.windowed + ", deterministic" * needs.deterministic


def _measure_device(needs: Needs, bf16: bool, verdicts: list[Verdict], job: Job) -> dict[str, float]:
    device = job.device
    dist.barrier(job.host_group)
    found = {f"{name} matmuls": rates.matmul_tflops(device, DTYPES[name]) for name in ["bf16"] * bf16 + ["fp32"]}
    if chosen := [each.name for each in verdicts if each.key == "attention" and each.chosen]:
        shape = *rates.ATTENTION_SHAPE[device.type], needs.head_size
        found["attention"] = rates.attention_tflops(choose_kernel(chosen[0], needs), device, needs.dtype, shape)
    dist.barrier(job.host_group)
    found["memory"] = rates.memory_gb_per_s(device)
    if device.type == "cuda":
        found["copies to the host"] = rates.host_link_gb_per_s(device)
    return found


def _conclude(facts: list[Facts], problems: list[str], output: Path | None) -> None:
    warnings, errors = findings.warnings(facts), [*findings.errors(facts), *problems]
    for text in warnings:
        show(f"warning: {text}")
    if not warnings and not errors:
        show("Nothing is amiss.")
    if output:
        write_hardware(output, facts)
        show(f"Wrote {output}, for `ithaca plan CONFIG --hardware {shlex.quote(str(output))}`.")
    else:
        show("With --output FILE, these rates are saved for `ithaca plan --hardware FILE`.")
    if errors:
        raise Failure("\n".join(errors))
