"""A job's layout and plan are checked on the login node, so that it does not queue for hours only to be refused."""

import math
import os
import re
from contextlib import suppress
from typing import Any

from ...parallel_state.errors import Failure, Refusal
from ..config.schema import Config
from ..config.slurm import SlurmConfig, seconds_of
from ..job.report import say
from ..plan.estimate import Plan, changed
from ..plan.fit import check_fit, check_installed
from ..plan.flops import checkpoint_bytes
from ..plan.hardware import load_hardware
from ..plan.memory import memory_options
from ..plan.resolve import resolve
from ..plan.warnings import setting_warnings
from ..watch.loggers import check_loggers
from .commands import partition_nodes
from .script import DATASETS_CACHE

# These find each GPU's name among a node's resources and features. A MIG slice counts as none of them.
_GPU_NAMES = {
    "h100": r"(.*[^a-z])?h100(?!\d)",
    "h200": r"(.*[^a-z])?h200(?!\d)",
    "rtx4090": r"(.*[^a-z])?rtx4090(?!\d)",
    "a100": r"(?!.*(?<!\d)40g)(.*[^a-z])?a100(?!\d)(?=([_-]\w*)*?[_-]80(?!\d)|.*(?<!\d)80gb)",
    "a100-40gb": r"(.*[^a-z])?a100(?!\d)",
}
ASSUMED_GPU = "h100"
_GUESSES = {
    None: f"Slurm does not say which GPUs the nodes have, so this plan assumes {ASSUMED_GPU}.",
    "a100-40gb": "Slurm does not say that all A100s have 80 GB (slurm.hardware=a100), so this plan assumes 40 GB.",
}
ASSUMED_DISK_BYTES_PER_S = 1e9  # Where no rate is stated, the warning allows for this one, which all ranks share.
STEPS_TO_SAVE = 1.5  # The warning may come as a step begins, and that step may be a slow one.
LONGEST_WARNING_S = 2**16 - 1  # Slurm's --signal takes no more.


def check_devices(config: Config) -> bool:
    """Checks the layout, and returns whether the job needs GPUs."""
    check_own_gpus(config)
    check_layout(config)
    return uses_gpus(config.train.device, config.slurm.hardware)


def check_own_gpus(config: Config) -> None:
    if config.run.share_gpus:
        raise Refusal("run.share_gpus=true, but `ithaca submit` asks for one GPU a rank. Set it to false.")


def check_layout(config: Config) -> None:
    slurm = config.slurm
    try:
        config.parallel.layout(slurm.ranks)
    except Refusal as error:
        ranks = f"slurm.nodes={slurm.nodes} × slurm.ranks_per_node={slurm.ranks_per_node}"
        raise Refusal(f"{error}\nThe job's ranks are {ranks}.") from None
    check_fit(config)


def for_scoring(config: Config) -> Config:
    """Returns the config of the jobs that score a run's milestones. They keep its layout, with fewer dp ranks."""
    slurm = config.slurm
    name = f"{slurm.name or os.path.basename(os.path.abspath(config.run.dir))}-eval"
    directives = [each for each in slurm.directives if not each.startswith("--job-name")]  # They take turns by name.
    slurm_keys = {"nodes": config.eval.nodes or slurm.nodes, "name": name, "directives": directives}
    config = changed(config, slurm=slurm_keys, parallel={"replicas": 1})
    try:
        config.parallel.layout(config.slurm.ranks)
    except Refusal as error:
        raise Refusal(f"eval.nodes={config.eval.nodes} does not fit the run's layout: {error}") from None
    return config


def check_packages(config: Config, trains: bool) -> None:
    if not config.slurm.container:  # A container has packages of its own.
        check_installed(config)
        if trains:
            check_loggers(config.log)


def paths_of(config: Config) -> list[str]:
    """Returns what the job uses. A name that is no path here is the hub's, or a word such as `bytes`."""
    model, data = config.model, config.data
    names = model.hf, model.init, config.eval.weights, config.eval.task_dir, data.tokenizer, data.chat.template
    names += (str(DATASETS_CACHE),) if config.eval.benchmarks else ()
    read = [name for name in names if name and os.path.exists(os.path.expanduser(name))]
    return [*read, *filter(None, [config.checkpoint.dir]), *(source.path for source in (*data.train, *data.valid))]


def uses_gpus(device: str, hardware: str) -> bool:
    kind = device if hardware == "auto" else load_hardware(hardware).device
    if device not in ("auto", kind):
        raise Refusal(f"train.device={device} cannot run on slurm.hardware={hardware}. Set one of them to auto.")
    return kind != "cpu"


def find_hardware(slurm: SlurmConfig, device: str) -> str | None:
    """Returns the hardware that the config names, or the GPU that all of the partition's nodes name, or None."""
    if slurm.hardware != "auto":
        return slurm.hardware
    if device == "cpu":
        return "cpu"
    with suppress(Failure):
        nodes = partition_nodes(slurm.partition).values()
        for gpu, name in _GPU_NAMES.items():
            if nodes and all(re.match(rf"(?!.*\dg\.\d+gb){name}", node.lower()) for node in nodes):
                return gpu
    return None


def resolve_choices(config: Config, force: bool) -> dict[str, dict[str, Any]]:
    """Returns the keys to freeze, by section: the plan's choices for `auto`, where the hardware is known."""
    slurm, layout = config.slurm, config.parallel.layout(config.slurm.ranks)
    known = find_hardware(slurm, config.train.device)
    hardware = known or ASSUMED_GPU
    resolved = resolve(config, slurm.ranks, hardware, _node_memory_gib(slurm.partition))
    device, planned = load_hardware(hardware).device, resolved.config
    say(resolved.report)
    choices: dict[str, dict[str, Any]] = {}
    if known:  # A node whose GPUs are gone then fails, and does not train on its CPUs.
        choices["train"] = {"device": device, "dtype": planned.train.dtype, "compile": planned.train.compile}
    if slurm.hardware == "auto" and known in _GUESSES:
        say(f"{_GUESSES[known]} The job chooses its memory options for the GPUs that it gets. Set slurm.hardware.")
    else:
        choices["memory"] = planned.memory.model_dump()
    memory = memory_options(planned, planned.memory.mode, device)
    for line in setting_warnings(changed(config, **choices), layout, memory):
        say(line)
    if not force:
        check_memory(resolved.plan)
    return choices | {"slurm": {"save_s": check_time_to_save(resolved.plan, force).save_s}}


def check_memory(plan: Plan) -> None:
    if not plan.fits:
        raise Refusal(
            f"the plan does not fit on {plan.cluster.ranks} ranks of {plan.cluster.hardware.name}. "
            "Change the layout or the nodes, correct slurm.hardware, or submit with --force."
        )


def check_time_to_save(plan: Plan, force: bool = False) -> SlurmConfig:
    """Returns the `slurm` section, with a warning that comes early enough."""
    rate = plan.cluster.hardware.storage_bytes_per_s or ASSUMED_DISK_BYTES_PER_S
    return _with_time_to_save(plan.config.slurm, plan.longest_step_s, checkpoint_bytes(plan.config) / rate, force)


def saves_in_time(slurm: SlurmConfig, step_s: float) -> bool:
    with suppress(Refusal):
        _with_time_to_save(slurm, step_s, writing_s=0, force=False)  # The time to write refuses no job.
        return True
    return False


def _node_memory_gib(partition: str | None) -> float | None:
    with suppress(Failure, ValueError):
        sizes = [int(size) for size in partition_nodes(partition, "%m").values()]
        return min(size for size in sizes if size > 1) / 1024  # A node whose memory is not configured has 1 MiB.
    return None


def _with_time_to_save(slurm: SlurmConfig, step_s: float, writing_s: float, force: bool) -> SlurmConfig:
    """The ranks can save only between steps, so the warning must come at least a step before the limit."""
    limit_s = seconds_of(slurm.time) if slurm.time else math.inf
    needed_s = STEPS_TO_SAVE * step_s + min(writing_s, limit_s / 4)
    if slurm.warning_s + needed_s >= limit_s:  # The disk's speed is a guess, and must refuse no job.
        needed_s = STEPS_TO_SAVE * step_s
    if slurm.save_s is None and needed_s > slurm.warning_s / 3:
        slurm = slurm.model_copy(update={"save_s": min(slurm.warning_s + round(needed_s), LONGEST_WARNING_S)})
    if not step_s < slurm.warning_s < limit_s and not force:
        raise Refusal(
            f"a step takes an estimated {step_s:,.0f} s, so with slurm.time={slurm.time} and a warning "
            f"{slurm.warning_s} s before the limit (slurm.save_s), the job could not save in time. "
            "Raise them, or submit with --force."
        )
    return slurm if slurm.warning_s < limit_s else slurm.model_copy(update={"save_s": None})
