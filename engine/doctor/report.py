"""Writes the doctor's report, a section at a time. Ranks that say the same share a line."""

from collections.abc import Collection, Iterable
from statistics import median

from ..plan.report import size_text
from .facts import UNITS, Facts, Machine, Verdict, device_rates, group_rates, link_rates, ranks_by_node, ranks_with


def spans(numbers: Collection[int]) -> str:
    """Writes 0, 1, 2, 3 and 8 as `0-3, 8`."""
    members = set(numbers)
    starts, ends = (sorted(n for n in members if n + step not in members) for step in (-1, 1))
    return ", ".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(starts, ends, strict=True))


def named(ranks: Collection[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {spans(ranks)}"


def section(title: str, rows: Iterable[tuple[str, ...]]) -> str:
    """Returns no text if there are no rows. The last column is not padded, so it may be long."""
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([title, *lines, "", ""]) if rows else ""


def machines_text(machines: list[Machine]) -> str:
    versions = ranks_with(each.versions.items() for each in machines)
    nodes, rows = ranks_by_node(machines), []
    for node, ranks in nodes.items():
        first, cores = machines[ranks[0]], {core for rank in ranks for core in machines[rank].cores}
        host = f"{size_text(first.host_memory_bytes)} of memory, cores {spans(cores)}"
        rows.append((node, named(ranks), host))
        for device, places in ranks_with([_device(machines[rank])] for rank in ranks).items():
            rows.append(("", named([ranks[place] for place in places]), device))
        rows += [("", "RDMA", port) for port in first.adapters or ["no adapter"] * (len(nodes) > 1)]
    some = [(name, version + _where(ranks, len(machines))) for (name, version), ranks in versions.items()]
    return section("Versions", some) + section("Nodes and devices", rows)


def kernels_text(verdicts: list[list[Verdict]], case: str) -> str:
    rows = [
        ("*" * each.chosen, f"kernels.{each.key}={each.name}", each.text + _where(ranks, len(verdicts)))
        for each, ranks in ranks_with(verdicts).items()
    ]
    return section(f"Kernels, for {case} (* is what a run would use)", rows)


def rates_text(facts: list[Facts]) -> str:
    rows = [(name, _spread(rates.values(), UNITS[name])) for name, rates in device_rates(facts).items()]
    for across, name in (False, "to a rank of the node"), (True, "to another node"):
        if links := link_rates(facts, across):
            rows.append((name, _spread(links.values(), "GB/s")))
    axes = []
    for (axis, name), groups in group_rates(facts).items():
        nodes = max(len({facts[rank].machine.node for rank in ranks}) for ranks in groups)
        size = f"{len(next(iter(groups)))} ranks on {nodes} node{'s' * (nodes > 1)}"
        axes.append((axis, size, name, _spread(groups.values(), "GB/s")))
    transports = ranks_with(sorted(own.transports.used) if own.transports else () for own in facts)
    return (
        section(f"Rates of a rank, with attention in {facts[0].dtype}: the median (and the range)", rows)
        + section("Collectives on each axis, in bytes that a rank sends", axes)
        + section("NCCL's transports", [(name, named(ranks)) for name, ranks in transports.items()])
    )


def _device(machine: Machine) -> str:
    memory = size_text(machine.memory_bytes) if machine.memory_bytes else ""
    threads = f"{machine.threads} thread{'s' * (machine.threads > 1)} a rank"
    return ", ".join(filter(None, [machine.device_name, memory, machine.place, threads]))


def _where(ranks: list[int], world_size: int) -> str:
    return f" ({named(ranks)})" if len(ranks) < world_size else ""


def _spread(rates: Collection[float], unit: str) -> str:
    return f"{median(rates):.4g} {unit}" + f" ({min(rates):.4g} to {max(rates):.4g})" * (len(rates) > 1)
