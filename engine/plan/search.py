"""Tries the layouts of a job, each with its fastest memory options that fit."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import product

from ...models.ffn.experts import experts_in
from ...models.memory import MemoryOptions
from ...parallel_state.errors import Refusal
from ...parallel_state.layout import TOKEN_AXES, Layout
from ..config.execution import MemoryConfig, ParallelConfig
from ..config.schema import Config
from .documents import Documents
from .estimate import Cluster, Plan, best, changed, for_hardware, options
from .fit import check_fit, fewest_heads
from .memory import sp_overlap
from .speed import useful_flops

SHOWN = 8
WIDEST = {"tp": 16, "sp": 128, "ring": 512, "pp": 64}
FULL_MICRO_BATCH = 8192  # More tokens than this on a tp group gain no speed.
LEAST_PIECE = 1024  # A sample is cut into shorter pieces only if the batch could not fill the ranks otherwise.
PATIENCE = 24  # Of layouts that split a sequence alike, this many in a row may fail to hold a longer one.
LONGEST = 2**30
MORE_RANKS = (2, 4, 8, 16, 32, 64)

StepLimit = Callable[[float], bool]  # It tells whether a step may take so many seconds.


@dataclass(frozen=True)
class Findings:
    ranked: list[Plan]  # These are the fastest that fit, best first.
    winner: Plan  # It is the first of those, or else the nearest miss.
    longest: Plan | None  # It has the longest context that fits.
    with_more_ranks: Plan | None  # It is looked for only if nothing fits.


def search(
    config: Config, cluster: Cluster, documents: Documents | None = None, allows: StepLimit = lambda step_s: True
) -> Findings:
    """The layout and `train.micro_batch` are chosen anew. What the config says under `memory` is kept.

    Only a plan whose longest step the caller `allows` is offered.
    """

    def allowed(plans: list[Plan]) -> list[Plan]:
        return [plan for plan in plans if allows(plan.longest_step_s)]

    config = for_hardware(config, cluster.hardware)
    space = _Space(config, cluster, documents)
    fitting, longest = space.fastest(), space.longest(allows)
    if ranked := allowed(fitting):
        return Findings(ranked, ranked[0], longest, None)
    at_the_peak_s = useful_flops(config) / cluster.ranks / cluster.hardware.highest_flops
    factors = (factor for factor in MORE_RANKS if allows(at_the_peak_s / factor))
    larger = (allowed(_Space(config, _grown(cluster, factor), documents).fastest()) for factor in factors)
    nearest = fitting[0] if fitting else space.nearest_miss()
    return Findings([], nearest, longest, next((plans[0] for plans in larger if plans), None))


def _grown(cluster: Cluster, factor: int) -> Cluster:
    one_node = cluster.ranks == cluster.ranks_per_node
    per_node = min(cluster.ranks * factor, cluster.hardware.devices_per_node) if one_node else cluster.ranks_per_node
    return replace(cluster, ranks=cluster.ranks * factor, ranks_per_node=per_node)


class _Space:
    def __init__(self, config: Config, cluster: Cluster, documents: Documents | None) -> None:
        self._cluster, self._documents, self._seq_len = cluster, documents, config.data.seq_len
        config = changed(config, parallel=ParallelConfig().model_dump(), train={"micro_batch": 1})
        self._config, self._options = config, cache(self._list_options)
        self._layouts = list(_layouts(config, cluster))

    def fastest(self) -> list[Plan]:
        """No memory option makes a layout faster than its bound, so most layouts need no look at their memory."""
        bounds = [
            (min(plan.least_step_s for plan in self._plans(variant, layout, _unconstrained)), variant, layout)
            for config, layout in self._layouts
            for variant in _variants(config, layout)
        ]
        found: dict[Layout, Plan] = {}
        ranked: list[Plan] = []
        for bound, config, layout in sorted(bounds, key=lambda entry: entry[0]):
            if len(ranked) == SHOWN and bound >= ranked[-1].step_s:
                break
            if not any(plan.fits for plan in self._plans(config, layout, _frugal)):
                continue
            plan = best(list(self._plans(config, layout)), config.memory)
            if layout not in found or plan.step_s < found[layout].step_s:
                found[layout] = plan
                ranked = sorted(found.values(), key=lambda plan: plan.step_s)[:SHOWN]
        return ranked

    def nearest_miss(self) -> Plan:
        tried = (entry for tier in self._tiers() for entry in tier[:PATIENCE])
        plans = (plan for config, layout in tried for plan in self._plans(config, layout, _frugal))
        return min(plans, key=lambda plan: plan.load)

    def longest(self, allows: StepLimit) -> Plan | None:
        """Finds the longest context at the config's batch, to about 3%. A layout is searched if it beats the best."""
        found, length = None, 0
        for tier in self._tiers():
            misses = 0
            for config, layout in tier:
                if (longer := self._longest_from(length, config, layout, allows)) > length:
                    found, length, misses = (config, layout), longer, 0
                elif (misses := misses + 1) == PATIENCE:
                    break
        return found and best(list(self._plans(changed(found[0], data={"seq_len": length}), found[1])), found[0].memory)

    def _longest_from(self, low: int, config: Config, layout: Layout, allows: StepLimit) -> int:
        high, trial = LONGEST + 1, _next_length(low)
        while trial < high:
            plans = self._plans(changed(config, data={"seq_len": trial}), layout, _frugal)
            fitting = next((plan for plan in plans if plan.fits), None)
            low, high = (trial, high) if fitting and allows(fitting.longest_step_s) else (low, trial)
            trial = max(_next_length(low), _rounded(min(2 * low, (low + high) // 2)))
        return low

    def _tiers(self) -> list[list[tuple[Config, Layout]]]:
        """Groups the layouts by the ranks that split a sequence, most first. Replicas never save memory."""
        tiers: dict[int, list[tuple[Config, Layout]]] = defaultdict(list)
        for config, layout in sorted(self._layouts, key=lambda entry: (entry[1].pp, entry[1].ring)):
            if layout.replicas == 1:
                tiers[layout.size("ring", "sp", "tp")].append((config, layout))
        return [tiers[split] for split in sorted(tiers, reverse=True)]

    def _list_options(self, pipelined: bool, overlap: int) -> list[tuple[Config, MemoryOptions]]:
        config = changed(self._config, parallel={"pp": 1 + pipelined, "sp_overlap": overlap})
        return options(config, self._cluster.hardware)

    def _plans(
        self, config: Config, layout: Layout, wanted: Callable[[MemoryConfig], bool] | None = None
    ) -> Iterator[Plan]:
        choices = self._options(layout.pp > 1, sp_overlap(config, self._cluster.hardware.device))
        documents = self._documents if config.data.seq_len == self._seq_len else None
        for option, memory in [choice for choice in choices if wanted and wanted(choice[0].memory)] or choices:
            yield Plan(config.model_copy(update={"memory": option.memory}), layout, memory, self._cluster, documents)


def _unconstrained(memory: MemoryConfig) -> bool:
    return memory.mode == "fastest"


def _frugal(memory: MemoryConfig) -> bool:
    """If any options fit, one of these does: `smallest`, less what the host has no room for."""
    return memory.mode == "smallest" and memory.keep_attention_layers is None


def _layouts(config: Config, cluster: Cluster) -> Iterator[tuple[Config, Layout]]:
    """tp stays inside a node, and no rank is left without a head."""
    ranks, heads = cluster.ranks, fewest_heads(config).number
    divisors = [size for size in range(1, ranks + 1) if ranks % size == 0]

    def sizes(axis: str, left: int, most: int) -> list[int]:
        return [size for size in divisors if left % size == 0 and size <= min(most, WIDEST[axis])]

    for tp in sizes("tp", ranks, min(cluster.ranks_per_node, heads)):
        for sp in sizes("sp", ranks // tp, heads // tp):
            for ring in sizes("ring", ranks // (tp * sp), ranks):
                for pp in sizes("pp", ranks // (tp * sp * ring), config.model.num_hidden_layers):
                    rest = ranks // (tp * sp * ring * pp)
                    for found in _with_replicas(config, Layout(tp=tp, sp=sp, ring=ring, pp=pp, dp=rest), cluster):
                        yield from _with_ep(*found, cluster)


def _with_ep(config: Config, layout: Layout, cluster: Cluster) -> Iterator[tuple[Config, Layout]]:
    """Of the sizes that share the experts evenly, it yields 1, the widest, the widest in a node, and their halves."""
    counts = [each.count for each in experts_in(config.model.spec).values()]
    widest = math.gcd(layout.size(*TOKEN_AXES), *counts) if counts else 1
    in_a_node = math.gcd(widest, cluster.ranks_per_node)
    for ep in sorted({1, *(size // part for size in (in_a_node, widest) for part in (1, 2) if size % part == 0)}):
        yield (changed(config, parallel={"ep": ep}) if ep > 1 else config), replace(layout, ep=ep)


def _with_replicas(config: Config, layout: Layout, cluster: Cluster) -> Iterator[tuple[Config, Layout]]:
    """Yields the layout with no replicas, and with one copy of the weights to a node, to 8 nodes or to 32."""
    sizes = {axis: layout.size(axis) for axis in WIDEST}
    try:
        check_fit(changed(config, parallel=sizes))
    except Refusal:
        return
    stage = cluster.ranks // layout.pp
    counts = {1, *(stage // (nodes * cluster.ranks_per_node) for nodes in (1, 8, 32))}
    for replicas in sorted(count for count in counts if count and layout.dp % count == 0):
        parallel = sizes | {"replicas": replicas}
        yield changed(config, parallel=parallel), replace(layout, replicas=replicas, dp=layout.dp // replicas)


def _variants(config: Config, layout: Layout) -> Iterator[Config]:
    """Yields larger micro-batches where samples are short, and interleaving where there are layers for it."""
    filling_the_ranks = -(-layout.world_size // (layout.tp * config.train.global_batch))
    if layout.size("ring", "sp") > max(config.data.seq_len // LEAST_PIECE, 2 * filling_the_ranks):
        return
    rows = -(-config.train.global_batch // layout.size("replicas", "dp", "pp"))
    filling = FULL_MICRO_BATCH * layout.size("ring", "sp") // config.data.seq_len
    micro_batches = sorted({1, max(1, min(rows, filling // 4)), max(1, min(rows, filling))})
    interleaves = [1, 2] if 1 < layout.pp <= config.model.num_hidden_layers // 2 else [1]
    for micro_batch, interleave in product(micro_batches, interleaves):
        yield changed(config, parallel={"pp_interleave": interleave}, train={"micro_batch": micro_batch})


def _rounded(length: int) -> int:
    """Rounds down to six leading bits, and to a multiple of 64."""
    return length - length % max(64, 1 << max(0, length.bit_length() - 6))


def _next_length(length: int) -> int:
    return _rounded(length + max(64, length // 32))
