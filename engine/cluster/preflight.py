"""What is checked, fetched and settled on the login node, so that a job does not queue for hours only to be refused."""

import os
import re
from contextlib import suppress
from pathlib import Path

from ...models.hub import locate
from ...parallel_state.errors import Failure, Refusal
from ..config.schema import Config
from ..fit import check_fit
from ..job.report import say
from ..plan import settle
from ..plan.hardware import load_hardware
from .commands import partition_nodes

KNOWN_GPUS = ("h100", "h200", "a100")
ASSUMED_GPU = "h100"
_WEIGHTS = ["model*.safetensors", "model.safetensors.index.json"]
_TOKENIZER = ["tokenizer*", "vocab.json", "merges.txt", "*_tokens*.json", "chat_template.jinja"]


def check_layout(config: Config) -> None:
    slurm = config.slurm
    try:
        config.parallel.layout(slurm.ranks)
    except Refusal as error:
        ranks = f"slurm.nodes={slurm.nodes} × slurm.ranks_per_node={slurm.ranks_per_node}"
        raise Refusal(f"{error}\nThe job's ranks are {ranks}.") from None
    check_fit(config)


def check_inputs(config: Config, fetch_weights: bool) -> None:
    """Opens the data, and brings the tokenizer and the weights into the hub's cache."""
    from ..data import open_samples

    model = config.model
    open_samples(config)
    if any(Path(config.run.dir, "checkpoints").glob("step-*")):  # it resumes, and needs no first weights
        return
    if model.init == "pretrained" and fetch_weights:
        if not any(locate(model.hf or "", _WEIGHTS, "model.hf").glob(_WEIGHTS[0])):
            raise Refusal(
                f"model.hf={model.hf} has no {_WEIGHTS[0]}. Give a folder that has, or set model.init=random."
            )
    elif model.init not in ("random", "pretrained") and not os.path.exists(model.init):
        raise Refusal(f"model.init={model.init} does not exist. Give `random`, `pretrained`, or a run or checkpoint.")


def fetch_tokenizer(config: Config) -> None:
    """For an export, which does without one if it must."""
    if (source := config.data.tokenizer or config.model.hf) not in (None, "bytes"):
        try:
            locate(source or "", _TOKENIZER, "data.tokenizer" if config.data.tokenizer else "model.hf")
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
    hardware = find_hardware(config)
    plan = settle(config, config.slurm.ranks, hardware or ASSUMED_GPU)
    say(plan.report)
    result = plan.config
    if hardware is None:
        say(f"Slurm does not say which GPUs the nodes have, so this plan assumes {ASSUMED_GPU}. Set slurm.hardware.")
        result.train = config.train  # the nodes choose the device, the dtype and whether to compile
    else:  # a node whose GPUs are gone then fails, and does not train on its CPUs
        result.train.device = load_hardware(hardware).device
    if not (plan.fits or force):
        raise Refusal(
            f"the plan does not fit on {config.slurm.ranks} ranks of {hardware or ASSUMED_GPU}. "
            "Change the layout or the nodes, correct slurm.hardware, or submit with --force."
        )
    return result
