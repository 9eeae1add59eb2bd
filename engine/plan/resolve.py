"""Resolves a config's `auto` choices ahead of its run."""

from dataclasses import dataclass, replace

from ...parallel_state.errors import Refusal
from ..config.schema import Config
from .estimate import Cluster, Plan, changed, plan_for
from .hardware import load_hardware
from .kernels import IN_THE_CONTAINER, installed_libraries
from .report import as_text
from .sampling import sample_documents

MAX_RANKS = 2**20


@dataclass(frozen=True)
class ResolvedConfig:
    config: Config
    fits: bool
    report: str
    plan: Plan  # It is for the worst case, in which each sample is one document.


def resolve(config: Config, ranks: int, hardware: str, node_gib: float | None = None) -> ResolvedConfig:
    """Resolves `memory.mode`, with any memory options that `auto` adds to it, the dtype and compiling."""
    plan = plan_for(config, cluster_for(config, ranks, hardware, node_gib))
    resolved, report = plan.config, as_text(replace(plan, documents=sample_documents(config)))
    if plan.cluster.hardware.device == "cpu":  # A node's CPU may not be this machine's.
        resolved = changed(resolved, train={"dtype": config.train.dtype})
    if not plan.fits:
        report += " `ithaca plan --search` finds a layout that does."
    return ResolvedConfig(resolved.model_copy(deep=True), plan.fits, report, plan)


def cluster_for(config: Config, ranks: int, hardware: str, node_gib: float | None = None) -> Cluster:
    """A node's host memory is the least of the hardware's, `slurm.memory`, and `node_gib`, which Slurm reports."""
    if not 1 <= ranks <= MAX_RANKS:
        raise Refusal(f"a plan is for 1 to {MAX_RANKS:,} ranks, not {ranks}. Change --ranks.")
    machine, slurm = load_hardware(hardware), config.slurm
    host_gib = min(filter(None, [machine.host_memory_gib, slurm.memory_gib, node_gib]))
    machine = machine.model_copy(update={"host_memory_gib": host_gib})
    as_submitted = ranks == slurm.ranks
    on_a_node = slurm.ranks_per_node if as_submitted else ranks
    libraries = IN_THE_CONTAINER if slurm.container else installed_libraries()
    if config.run.share_gpus and machine.memory_gib:
        sharers = -(-on_a_node // machine.devices_per_node)
        machine = machine.model_copy(update={"memory_gib": machine.memory_gib / sharers})
        return Cluster(machine, ranks, on_a_node, libraries)
    return Cluster(machine, ranks, min(on_a_node, machine.devices_per_node), libraries)
