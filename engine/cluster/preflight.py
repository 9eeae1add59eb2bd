"""What is checked, fetched and settled on the login node, so that a job does not queue for hours only to be refused."""

import math
import os
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ...models.hub import TOKENIZER_FILES, WEIGHT_FILES, locate
from ...parallel_state.errors import Failure, Refusal
from ..config.schema import Config
from ..config.slurm import SlurmConfig, seconds_of
from ..fit import check_fit, check_storable
from ..flops import trained_count
from ..job.report import say
from ..plan import settle
from ..plan.hardware import load_hardware
from .commands import partition_nodes

if TYPE_CHECKING:
    from ..origin import Origin

KNOWN_GPUS = ("h100", "h200", "a100", "rtx4090")
ASSUMED_GPU = "h100"
ASSUMED_DISK_BYTES_PER_S = 1e9  # for the whole job


def check_layout(config: Config) -> None:
    slurm = config.slurm
    try:
        config.parallel.layout(slurm.ranks)
    except Refusal as error:
        ranks = f"slurm.nodes={slurm.nodes} × slurm.ranks_per_node={slurm.ranks_per_node}"
        raise Refusal(f"{error}\nThe job's ranks are {ranks}.") from None
    check_fit(config)


def check_inputs(config: Config, verb: str, fetch_weights: bool) -> None:
    """Opens the data, and brings the tokenizer, the chat template and the weights into the hub's cache."""
    from ..checkpoint.team import Team
    from ..data import open_samples, open_validation
    from ..evaluation.evaluate import open_tasks

    has_weights = any(Path(config.run.dir, "checkpoints").glob("step-*"))  # it resumes, or evaluates them
    origin = None
    if verb != "eval":
        try:
            origin = _origin(config, resumes=verb == "train")
        finally:  # a job that waits for its checkpoint needs its tokenizer fetched all the same
            open_validation(config, (origin.samples() if origin else open_samples(config)).sources)
    else:
        open_tasks(config, Team(), lambda note: None)
        if weights := config.eval.weights:
            has_weights = weights != "init"
            if has_weights and not os.path.exists(os.path.expanduser(weights)):
                raise Refusal(f"eval.weights={weights} does not exist. Give a run, a checkpoint, or `init`.")
    if config.lora.rank or not has_weights:  # a checkpoint of adapters lacks the weights under them
        _check_first_weights(config, origin, fetch_weights)


def _origin(config: Config, resumes: bool) -> "Origin | None":
    """What the job will resume or start from, held against the config. None if this node cannot read it."""
    from ..checkpoint import glance_at
    from ..checkpoint.files import Damage
    from ..checkpoint.folder import CheckpointFolder
    from ..origin import Origin

    folder, own = CheckpointFolder(Path(config.run.dir, "checkpoints")), None
    glance = partial(glance_at, check_sizes=True)
    try:
        if resumes and config.checkpoint.rollback_to:
            _, own = folder.rollback_target(config.checkpoint.rollback_to)
        own = own or (folder.path if resumes and folder.steps() else None)
        return Origin.find(config, own and glance(own), glance)
    except Damage as damage:
        raise Refusal(f"{damage}. Restore it, or choose another; `ithaca checkpoints RUN_DIR` lists them.") from None
    except OSError:
        return None


def _check_first_weights(config: Config, origin: "Origin | None", fetch: bool) -> None:
    from ..base_weights import Base, check_init_exists, holds_adapters
    from ..checkpoint import glance_at

    model = config.model
    if config.lora.rank:
        model = (origin.base if origin else Base.of(config, glance_at)).model
    check_init_exists(model)
    if model.init == "pretrained":
        if not (fetch or os.path.isdir(model.hf or "")):
            return
        if not any(locate(model.hf or "", WEIGHT_FILES, "model.hf").glob(WEIGHT_FILES[0])):
            raise Refusal(
                f"model.hf={model.hf} has no {WEIGHT_FILES[0]}. Give a folder that has, or set model.init=random."
            )
    if origin and origin.checkpoint and holds_adapters(origin.checkpoint):
        origin.base.check_under(origin.checkpoint)


def fetch_tokenizer(config: Config) -> None:
    """For an export, which does without one if it must."""
    if (source := config.data.tokenizer or config.model.hf) not in (None, "bytes"):
        try:
            locate(source or "", TOKENIZER_FILES, "data.tokenizer" if config.data.tokenizer else "model.hf")
        except Refusal as error:
            say(f"warning: the export may have no tokenizer: {error}")


def uses_gpus(config: Config) -> bool:
    device, hardware = config.train.device, config.slurm.hardware
    kind = device if hardware == "auto" else load_hardware(hardware).device
    if device not in ("auto", kind):
        raise Refusal(f"train.device={device} cannot run on slurm.hardware={hardware}. Set one of them to auto.")
    return kind != "cpu"


def find_hardware(config: Config) -> str | None:
    """None unless the config says, or all of the partition's nodes name the same GPU."""
    if config.slurm.hardware != "auto":
        return config.slurm.hardware
    if config.train.device == "cpu":
        return "cpu"
    with suppress(Failure):
        nodes = partition_nodes(config.slurm.partition).values()
        for gpu in KNOWN_GPUS:
            # A 40 GB card, or a slice of one, is not the planner's.
            named = rf"(?!.*(40gb?|\dg\.\d+gb))(.*[^a-z])?{gpu}(?!\d)"
            if nodes and all(re.match(named, node.lower()) for node in nodes):
                return gpu
    return None


def settled(config: Config, force: bool) -> Config:
    """The config with the `auto` choices that the plan was made for."""
    check_storable(config, config.parallel.layout(config.slurm.ranks))
    hardware = find_hardware(config)
    plan = settle(config, config.slurm.ranks, hardware or ASSUMED_GPU, _node_memory_gib(config))
    say(plan.report)
    result = plan.config
    if hardware is None:
        say(
            f"Slurm does not say which GPUs the nodes have, so this plan assumes {ASSUMED_GPU}. "
            "Smaller ones may run out of memory with its savings: set slurm.hardware."
        )
        result.train = config.train  # the nodes choose the device, the dtype and whether to compile
    else:  # a node whose GPUs are gone then fails, and does not train on its CPUs
        result.train.device = load_hardware(hardware).device
    if not (plan.fits or force):
        raise Refusal(
            f"the plan does not fit on {config.slurm.ranks} ranks of {hardware or ASSUMED_GPU}. "
            "Change the layout or the nodes, correct slurm.hardware, or submit with --force."
        )
    writing_s = 12 * trained_count(config) / ASSUMED_DISK_BYTES_PER_S
    result.slurm = _with_time_to_save(config.slurm, plan.step_s, writing_s, force)
    return result


def _node_memory_gib(config: Config) -> float | None:
    with suppress(Failure, ValueError):
        sizes = [int(size) for size in partition_nodes(config.slurm.partition, "%m").values()]
        return min(size for size in sizes if size > 1) / 1024  # a node whose memory is not configured has 1 MiB
    return None


def _with_time_to_save(slurm: SlurmConfig, step_s: float, writing_s: float, force: bool) -> SlurmConfig:
    """The ranks can save only between steps, so the warning must come at least a step before the limit."""
    limit_s = seconds_of(slurm.time) if slurm.time else math.inf
    needed_s = 1.5 * step_s + min(writing_s, limit_s / 4)
    if slurm.warning_s + needed_s >= limit_s:  # the disk's speed is a guess, and must refuse no job
        needed_s = 1.5 * step_s
    if slurm.save_s is None and needed_s > slurm.warning_s / 3:
        slurm = slurm.model_copy(update={"save_s": min(slurm.warning_s + round(needed_s), 2**16 - 1)})
    if not step_s < slurm.warning_s < limit_s and not force:
        raise Refusal(
            f"a step takes an estimated {step_s:,.0f} s, so with slurm.time={slurm.time} and a warning "
            f"{slurm.warning_s} s before the limit (slurm.save_s), the job could not save in time. "
            "Raise them, or submit with --force."
        )
    return slurm if slurm.warning_s < limit_s else slurm.model_copy(update={"save_s": None})
