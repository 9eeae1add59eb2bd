"""Judges what is amiss from the ranks' facts alone."""

from collections import Counter
from collections.abc import Iterator

from .facts import UNITS, Facts, K, device_rates, group_rates, link_rates, ranks_by_node, ranks_with
from .report import named, spans

# Slow is below this share of what is usual. A CPU shares its time and its caches, so it varies more.
SLOW_DEVICE = {"cuda": 0.8, "cpu": 0.5}
SLOW_LINK = {"cuda": 0.7, "cpu": 0.3}


def errors(facts: list[Facts]) -> list[str]:
    wrong = ranks_with([f"kernels.{v.key}={v.name}: {v.text}" for v in own.verdicts if v.wrong] for own in facts)
    return [f"{named(ranks)}: {text}" for text, ranks in wrong.items()]


def warnings(facts: list[Facts]) -> list[str]:
    setup = _differences, _shared_cores, _far_cores, _shared_gpus
    speed = _slow_devices, _slow_links, _slow_groups, _transports
    return [text for check in setup + speed for text in check(facts)]


def _slow(rates: dict[K, float], share: float) -> tuple[dict[K, float], float]:
    """Returns the slow ones, and the usual rate: the upper quartile, as one slow rank spoils most of a small ring."""
    usual = sorted(rates.values())[3 * len(rates) // 4] if rates else 0
    return {key: rate for key, rate in rates.items() if rate < share * usual}, usual


def _who(facts: list[Facts], rank: int) -> str:
    return f"rank {rank} on {facts[rank].machine.node}"


def _differences(facts: list[Facts]) -> Iterator[str]:
    described = [own.machine.versions | {"the device": own.machine.device_name} for own in facts]
    for name in dict.fromkeys(name for each in described for name in each):
        if len(values := ranks_with([each.get(name, "none")] for each in described)) > 1:
            yield f"{name} differs: {'; '.join(f'{value} on {named(ranks)}' for value, ranks in values.items())}."


def _shared_cores(facts: list[Facts]) -> Iterator[str]:
    for node, ranks in ranks_by_node([own.machine for own in facts]).items():
        machines = [facts[rank].machine for rank in ranks]
        threads, cores = sum(each.threads for each in machines), len({n for each in machines for n in each.cores})
        if threads > cores:
            yield (
                f"the ranks on {node} have {threads} threads for {cores} core{'s' * (cores > 1)}, and slow each other "
                "down. Give them more cores (Slurm's --cpus-per-task), or lower OMP_NUM_THREADS or the number of ranks."
            )


def _far_cores(facts: list[Facts]) -> Iterator[str]:
    machines = [own.machine for own in facts]
    if far := [rank for rank, each in enumerate(machines) if each.near_cores and not each.cores <= each.near_cores]:
        first = machines[far[0]]
        yield (
            f"{named(far)} may run away from the GPU's NUMA node, which slows launches and copies: "
            f"{_who(facts, far[0])} has cores {spans(first.cores)}, and its GPU is beside {spans(first.near_cores)}. "
            "Give the job cores there (Slurm's --exclusive), and leave the binding to Ithaca (srun --cpu-bind=none)."
        )


def _sharers(facts: list[Facts]) -> list[int]:
    gpus = ranks_with([(own.machine.node, own.machine.place)] if own.machine.place else [] for own in facts)
    return [rank for ranks in gpus.values() if len(ranks) > 1 for rank in ranks]


def _shared_gpus(facts: list[Facts]) -> Iterator[str]:
    if sharers := _sharers(facts):
        yield f"{named(sharers)} have no GPU to themselves, so their rates and links are not those of a real job."


def _slow_devices(facts: list[Facts]) -> Iterator[str]:
    kind = facts[0].machine.device_type
    symptoms: dict[int, list[str]] = {}
    for name, rates in device_rates(facts).items():
        slow, usual = _slow(rates, SLOW_DEVICE[kind])
        for rank, rate in slow.items():
            symptoms.setdefault(rank, []).append(f"{name} at {rate:.4g} {UNITS[name]} against {usual:.4g} elsewhere")
    causes = "another process, or heat and power limits (nvidia-smi -q)" if kind == "cuda" else "another process"
    for rank, found in sorted(symptoms.items()):
        yield f"{_who(facts, rank)} is slow: {'; '.join(found)}. Every step will wait for it. Look for {causes}."


def _slow_links(facts: list[Facts]) -> Iterator[str]:
    for across, where in ((False, "inside the node"), (True, "to other nodes")):
        rates = link_rates(facts, across)
        slow, usual = _slow(rates, SLOW_LINK[facts[0].machine.device_type])
        culprits = [rank for rank, count in Counter(rank for link in slow for rank in link).items() if count > 1]
        for rank in sorted(culprits):
            best = max(rate for link, rate in slow.items() if rank in link)
            yield f"both links of {_who(facts, rank)} {where} are slow: {best:.3g} GB/s against {usual:.3g} elsewhere."
        for (a, b), rate in slow.items():
            if a not in culprits and b not in culprits:
                link = f"the link between {_who(facts, a)} and {_who(facts, b)}"
                yield f"{link} is slow: {rate:.3g} GB/s against {usual:.3g} elsewhere."


def _slow_groups(facts: list[Facts]) -> Iterator[str]:
    for (axis, name), rates in group_rates(facts).items():
        slow, usual = _slow(rates, SLOW_LINK[facts[0].machine.device_type])
        for ranks, rate in slow.items():
            nodes = ", ".join(dict.fromkeys(facts[rank].machine.node for rank in ranks))
            group = f"the {axis} group of {named(ranks)} on {nodes}"
            yield f"{group} is slow: {name} at {rate:.3g} GB/s against {usual:.3g} elsewhere."


def _transports(facts: list[Facts]) -> Iterator[str]:
    if facts[0].machine.device_type != "cuda" or len(facts) == 1 or _sharers(facts):  # Sharers may use TCP by design.
        return
    logs = {rank: own.transports for rank, own in enumerate(facts) if own.transports and own.transports.used}
    if unread := [rank for rank in range(len(facts)) if rank not in logs]:
        yield f"NCCL's log shows no connection of {named(unread)}, so TCP cannot be ruled out. Unset NCCL_DEBUG_FILE."
    if on_tcp := [rank for rank, log in logs.items() if log.tcp]:
        clues = "; ".join(dict.fromkeys(clue for rank in on_tcp for clue in logs[rank].clues))
        advice = "Check that ranks see each other's GPUs and share /dev/shm, and NCCL_P2P_DISABLE and NCCL_SHM_DISABLE."
        if len({own.machine.node for own in facts}) > 1:
            advice = (
                "Check libibverbs or your cloud's NCCL plugin, that a container has /dev/infiniband, and the NCCL_IB_* "
                "variables. With NCCL_NET=IB a job fails instead of falling back."
            )
        said = f" Its log says: {clues}." if clues else ""
        yield f"NCCL falls back to TCP on {named(on_tcp)}, which is many times slower than RDMA.{said} {advice}"
