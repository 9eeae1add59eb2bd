"""A rank's flight record is torch's log of its latest collectives. In a stall, its supervisor asks for it.

Torch can also dump NCCL's record through a pipe, but that needs the GIL just as this thread does, and gives a pickle.
"""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...parallel_state.torch_private import flight_records, own_groups
from .stalls import Operation, Progress
from .wire import Wire

Entry = dict[str, Any]
BATCH_OF_SENDS = "nccl:coalesced"
POINT_TO_POINT = re.compile(r"(send|recv) \d+(?:->|<-)(\d+)")


def answer_requests(wire: Wire, rank: int) -> None:
    """Serves the supervisor's requests. It runs in a thread, so that it answers while the main thread is stuck."""
    while not wire.closed:
        for request in wire.receive(wait=True):
            _answer(wire, Path(request["folder"]), rank)


def _answer(wire: Wire, folder: Path, rank: int) -> None:
    """Sends the summary before it writes the files, since the disk may be what the job is stuck on."""
    texts = flight_records()
    records = [json.loads(text).get("entries", []) for text in texts.values()]
    wire.send({"kind": "flight record", "progress": summarise(records, own_groups())})
    kept_in = ""
    with suppress(OSError):  # For example, `verify` and `doctor` have no run folder.
        folder.mkdir(exist_ok=True)
        for backend, text in texts.items():
            (folder / f"rank-{rank}.{backend}.json").write_bytes(text)
        kept_in = str(folder)
    wire.send({"kind": "flight record kept", "folder": kept_in})


def summarise(records: list[list[Entry]], groups: dict[str, list[int]]) -> Progress:
    """`records` has each back end's entries, oldest first; `groups` has the ranks of this rank's groups, by name."""
    progress = Progress(joined=dict.fromkeys(groups, 0), waits_in=[], device_is_behind=False)
    oldest: dict[tuple[str, str, int | None], Operation] = {}
    for entries in records:
        for entry, state in _with_states(entries):
            group = entry["process_group"][0]
            if group not in groups:  # The group has been destroyed.
                continue
            if state == "queued":
                progress["device_is_behind"] = True
                continue
            if not entry["is_p2p"]:
                progress["joined"][group] = max(progress["joined"][group], entry["collective_seq_id"])
            if state == "running":
                operation = _operation(entry, groups[group])
                kind = operation["name"] if entry["is_p2p"] else ""
                oldest.setdefault((group, kind, operation["peer"]), operation)
    progress["waits_in"] = list(oldest.values())
    return progress


def _with_states(entries: list[Entry]) -> list[tuple[Entry, str]]:
    """Marks each operation as done, running, or queued: launched by the host, but not yet reached by its GPU."""
    # Gloo has no start events, nor has NCCL without TORCH_NCCL_ENABLE_TIMING. There a launch is all that is known.
    knows_starts = any(entry["time_discovered_started_ns"] for entry in entries)

    def state_of(entry: Entry) -> str:
        # While the host is inside the newest launch, that entry's events are not recorded yet, and read as passed.
        seen = "scheduled" if entry is entries[-1] and entry["state"] == "completed" else entry["state"]
        if entry["retired"] or seen == "completed":
            return "done"
        return "queued" if knows_starts and seen == "scheduled" else "running"

    def batch_of(entry: Entry) -> tuple[str, int]:
        return entry["process_group"][0], entry["p2p_seq_id"]

    # The sends of a batch have no events of their own. One more entry follows them, with the state of all.
    batches = {batch_of(entry): entry for entry in entries if entry["profiling_name"] == BATCH_OF_SENDS}
    return [
        (entry, state_of(batches.get(batch_of(entry), entry) if entry["is_p2p"] else entry))
        for entry in entries
        if entry["profiling_name"] != BATCH_OF_SENDS
    ]


def _operation(entry: Entry, ranks: list[int]) -> Operation:
    (group, description), name = entry["process_group"], entry["profiling_name"].partition(":")[2]
    peer = POINT_TO_POINT.fullmatch(name)
    return Operation(
        group=group,
        axis="world" if description == "default_pg" else description.removeprefix("mesh_"),
        size=len(ranks),
        name=peer[1] if peer else name.strip("_").removesuffix("_base"),
        number=entry["collective_seq_id"],
        peer=ranks[int(peer[2])] if peer else None,
    )
