"""Reads a trace of one step from torch's profiler: where the time went, and which tensors made the memory's peak."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from .stopwatch import MARK

Event = dict[str, Any]  # It is in Chrome's trace format, whose times are in microseconds.
STEP = f"{MARK}step"
PHASES = ("data", "save", "valid")


def time_split(events: list[Event], on_gpu: bool) -> dict[str, float]:
    """Splits `step_s` into seconds by cause. A collective counts only while no computation hides it."""
    spans = [event for event in events if event.get("ph") == "X"]
    step = next(span for span in spans if span["name"] == STEP and span.get("cat") == "user_annotation")
    edges = np.unique([(span["ts"], span["ts"] + span["dur"]) for span in spans])

    def during(categories: tuple[str, ...], wanted: Callable[[str], bool], any_thread: bool = False) -> np.ndarray:
        """Tells for each interval between two edges whether such a span covers it."""
        changes = np.zeros(len(edges), np.int64)
        chosen = [s for s in spans if s.get("cat") in categories and wanted(s["name"])]
        chosen = [s for s in chosen if any_thread or s["tid"] == step["tid"]]
        np.add.at(changes, edges.searchsorted([span["ts"] for span in chosen]), 1)
        np.add.at(changes, edges.searchsorted([span["ts"] + span["dur"] for span in chosen]), -1)
        return changes.cumsum()[:-1] > 0

    host = ("cpu_op", "user_annotation")
    if on_gpu:
        talking = during(("kernel",), lambda name: name.startswith("nccl"), any_thread=True)
        on_device = ("kernel", "gpu_memcpy", "gpu_memset")
        working = during(on_device, lambda name: not name.startswith("nccl"), any_thread=True)
    else:
        talking = during(host, lambda name: name.startswith("gloo:"), any_thread=True)
        # A compiled graph's own loops leave no spans, and the operators that it calls may wait.
        graphs = during(host, lambda name: "CompiledFxGraph" in name)
        called = during(host, lambda name: name.startswith(("ithaca::", "c10d::", "_c10d_functional::")))
        working = during(host, lambda name: name.startswith("aten::")) | (graphs & ~called)
    causes = {phase: during(host, (MARK + phase).__eq__) for phase in PHASES}
    causes |= {"compute": working, "collectives": talking, "other": np.True_}

    left, lengths = during(host, STEP.__eq__), np.diff(edges) / 1e6
    seconds = {"step_s": float(lengths[left].sum())}
    for cause, covered in causes.items():  # Where two causes overlap, the one listed first counts.
        seconds[f"{cause}_s"] = float(lengths[left & covered].sum())
        left &= ~covered
    return seconds


def cpu_memory(events: list[Event]) -> dict[str, Any]:
    """Lists the step's tensors at the moment of their peak, by the outermost operator that made them."""
    changes = sorted((event for event in events if event.get("name") == "[memory]"), key=lambda event: event["ts"])
    sizes, totals = {}, [0]  # Sizes go by address, so that freeing an earlier step's tensor counts for nothing.
    for change in changes:
        address, size = change["args"]["Addr"], max(change["args"]["Bytes"], 0)
        totals.append(totals[-1] + size - sizes.get(address, 0))
        sizes[address] = size
    alive = {change["args"]["Addr"]: change for change in changes[: totals.index(max(totals))]}

    outermost: dict[Any, list[Event]] = {}  # Each thread has its own list.
    operators = (event for event in events if event.get("cat") == "cpu_op" and event["name"].startswith("aten::"))
    for operator in sorted(operators, key=lambda event: (event["ts"], -event["dur"])):
        earlier = outermost.setdefault(operator["tid"], [])
        if not earlier or operator["ts"] >= earlier[-1]["ts"] + earlier[-1]["dur"]:
            earlier.append(operator)

    def maker(change: Event) -> str:
        candidates = outermost.get(change["tid"], [])
        if not (count := bisect_right(candidates, change["ts"], key=lambda event: event["ts"])):
            return "other"
        operator = candidates[count - 1]
        return operator["name"] if change["ts"] <= operator["ts"] + operator["dur"] else "other"

    tensors = Counter((maker(change), change["args"]["Bytes"]) for change in alive.values())
    held = [{"operator": name, "bytes": size, "count": count} for (name, size), count in tensors.items() if size > 0]
    return {
        "peak_bytes": sum(entry["bytes"] * entry["count"] for entry in held),
        "at_the_peak": sorted(held, key=lambda entry: -entry["bytes"] * entry["count"]),
    }
