"""A ledger as a table, and as JSON."""

import textwrap
from dataclasses import asdict
from typing import Any

from ithaca.engine.plan.report import memory_text, size_text

from . import rates
from .ledger import Entry, Ledger

COLUMNS = "TFLOP", "Memory GB", "Sent GB", "Launches", "ms", "of it idle"


def as_text(ledger: Ledger) -> str:
    plan, total, shape = ledger.plan, ledger.total, ledger.plan.work.shape
    width = max(map(len, ledger.entries))

    def row(name: str, entry: Entry) -> str:
        sizes = entry.flops / 1e12, entry.memory_bytes / 1e9, entry.sent_bytes / 1e9
        figures = *sizes, entry.launches, entry.seconds * 1e3, entry.waiting_s * 1e3
        return f"{name:<{width}}" + "".join(f"{_number(figure):>12}" for figure in figures)

    too_large = "It does not fit, by the plan. `ithaca plan --search` finds a layout that does."
    return "\n".join(
        [
            f"Rank {ledger.trace.rank} of {plan.layout}, {plan.cluster.ranks_per_node} in a node, "
            f"{plan.config.train.dtype}; {ledger.trace.backends}; "
            f"memory: {memory_text(plan)}.",
            f"A micro-batch of {shape.tokens:,} tokens, in documents of {ledger.document_tokens:,}, "
            f"with its share of the update. A step has {shape.micro_batches}.",
            "",
            f"{'Cause':<{width}}" + "".join(f"{column:>12}" for column in COLUMNS),
            *(row(cause, entry).rstrip() for cause, entry in ledger.entries.items()),
            row("All", total),
            "",
            f"Outside matmuls, attention and collectives: {ledger.other_bytes / 1e9:,.1f} GB of memory.",
            f"Host syncs in a step: {ledger.host_syncs}.",
            f"Peak of the tensors: {size_text(ledger.trace.peak_bytes)}; the plan has "
            f"{size_text(plan.peak.tensor_bytes)} for the worst rank.",
            f"Estimated, if no rank is slower than this one: {ledger.tokens_per_s:,.0f} tokens/s a GPU, "
            f"{ledger.mfu:.1%} MFU.",
            textwrap.fill(f"Every time is an estimate, at these rates: {rates.STATED}.", 110),
            *([] if plan.fits else [too_large]),
        ]
    )


def _number(figure: float) -> str:
    return f"{figure:,.1f}" if figure >= 1 else f"{figure:.3f}" if figure >= 0.0005 else ""


def as_data(ledger: Ledger) -> dict[str, Any]:
    total = ledger.total
    return {
        "layout": asdict(ledger.plan.layout),
        "rank": ledger.trace.rank,
        "kernels": ledger.trace.backends,
        "savings": asdict(ledger.plan.memory),
        "micro_batches": ledger.plan.work.shape.micro_batches,
        "document_tokens": ledger.document_tokens,
        "fits": ledger.plan.fits,
        "causes": {cause: asdict(entry) for cause, entry in ledger.entries.items()},
        "flops": total.flops,
        "other_bytes": ledger.other_bytes,
        "collective_bytes": total.sent_bytes,
        "launches": total.launches,
        "host_syncs": ledger.host_syncs,
        "peak_bytes": ledger.trace.peak_bytes,
        "estimated_seconds": total.seconds,
        "estimated_mfu": ledger.mfu,
        "estimated_tokens_per_s": ledger.tokens_per_s,
    }
