"""What must hold of a trace. Each check gives a line for every violation.

Devices, layouts and freed storages are not here: the fake H100 raises a `DeviceError` for those, as a GPU would.
"""

from collections import Counter

from .deadlocks import find_deadlock
from .trace import MULTIPROCESSORS

MOST_BYTES_A_BLOCK = 2**20  # about 50 µs for one multiprocessor


def violations(traces):
    """Runs every check on all ranks of a job, and gives what each one found."""
    found = {check.__name__: [line for trace in traces for line in check(trace)] for check in RANK_CHECKS}
    found["deadlock"] = list(filter(None, [find_deadlock(traces)]))
    return {name: list(dict.fromkeys(lines))[:8] for name, lines in found.items() if lines}


def races(trace):
    return trace.races


def host_syncs(trace):
    """One a step, and one for each routing. In the first step, a pipeline's ranks also vote on their shapes."""
    syncs = [sync for sync in trace.host_syncs if "pipelining:_warmup_p2p" not in sync.stack]
    for_counts = [sync for sync in syncs if sync.stack[0] == "models/experts/exchange:agree_on_counts"]
    syncs = [sync for sync in syncs if sync.stack[0] != "models/experts/exchange:agree_on_counts"]
    if late := [sync for sync in for_counts if any(frame.startswith("autograd:") for frame in sync.stack)]:
        yield f"the host waits for counts in the backward pass of {late[0].phase}"
    counts = Counter(sync.phase for sync in syncs)
    for step in _phases(trace, "step"):
        if counts[step] != 1:
            places = [f"{sync.what} in {sync.stack[0]}" for sync in syncs if sync.phase == step]
            yield f"the host waits {counts[step]} times in {step}: {', '.join(places)}"


def unfinished_saves(trace):
    """The writer's thread reads the copies as soon as the loop goes on."""
    for save in _phases(trace, "save"):
        last = max(number for number, launch in enumerate(trace.launches, 1) if launch.phase == save)
        if not any(sync.phase == save and sync.launches >= last for sync in trace.host_syncs):
            yield f"{save} does not wait for its copies to the host"


def recompilations(trace):
    first_times = {"start-up", *_phases(trace, "step")[:1], *_phases(trace, "validation")[:1]}
    return [f"a graph is compiled in {phase}" for phase in trace.graphs.values() if phase not in first_times]


def narrow_kernels(trace):
    """Linear attention's state goes from chunk to chunk, so a few heads cannot fill the device."""
    for launch in (each for each in trace.launches if each.work.kind != "linear attention"):
        blocks, moved = launch.work.blocks, launch.work.bytes
        if blocks and blocks < MULTIPROCESSORS and moved > blocks * MOST_BYTES_A_BLOCK:
            yield f"{launch.operator} in {launch.stack[0]} moves {moved / 1e6:.0f} MB on {blocks} multiprocessors"


def late_connections(trace):
    """NCCL allocates a connection's buffers at its first use, which must come before the model takes the memory."""
    connected = set()
    for launch in trace.launches:
        if own := launch.collective:
            kind = "p2p" if own.name in ("all_to_all", "batched p2p") else own.name  # both are made of sends
            peers = [transfer[:2] for transfer in own.transfers] or [()] * ("p2p" not in kind and len(own.ranks) > 1)
            needed = {(own.group, own.name == "p2p", kind, peer) for peer in peers}
            if launch.phase == "start-up":
                connected |= needed
            elif needed - connected:
                yield f"{own.name} among ranks {own.ranks} first connects in {launch.phase}, in {launch.stack[0]}"
                connected |= needed


RANK_CHECKS = races, host_syncs, unfinished_saves, recompilations, narrow_kernels, late_connections


def _phases(trace, kind):
    return list(dict.fromkeys(launch.phase for launch in trace.launches if launch.phase.startswith(kind)))
