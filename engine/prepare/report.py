"""Shows the progress bar, and builds the report that is printed at the end."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from rich import progress
from rich.console import Console

from ..data.prepared import Prepared
from ..job.report import say

LOG_EVERY_S = 60
SHOWN_FAULTS = 10


@contextmanager
def progress_bar(total: int) -> Iterator[Callable[[int, int], None]]:
    """Yields what to call with the bytes read and the tokens written. A log gets a line a minute instead."""
    console, logged = Console(stderr=True), time.monotonic()
    columns = progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn(), "{task.description}"
    with progress.Progress(
        *columns,
        progress.TimeRemainingColumn(),
        console=console,
        refresh_per_second=2,
        transient=True,
        disable=not console.is_terminal,
    ) as bar:
        task = bar.add_task("", total=total)

        def show(done: int, tokens: int) -> None:
            nonlocal logged
            bar.update(task, completed=done, description=f"{tokens:,} tokens")
            if bar.disable and time.monotonic() > logged + LOG_EVERY_S:
                logged = time.monotonic()
                say(f"{done / max(total, 1):.1%} of {total:,} bytes, {tokens:,} tokens")

        yield show


def skip_broken(record: Prepared, fault: Callable[[], str]) -> None:
    """Only the first faults are worked out, since a line's number may take reading the file up to it."""
    record.broken += 1
    if record.broken <= SHOWN_FAULTS:
        say(f"skipped {fault()}" + "\nFurther ones are only counted." * (record.broken == SHOWN_FAULTS))


def summary(name: str, records: list[Prepared]) -> str:
    """Tabulates the lengths. The share of tokens in documents of a length or more is what a long context can use."""
    documents = np.sum([record.documents for record in records], 0)
    tokens = np.sum([record.tokens for record in records], 0)
    lines = [f"{name}: {documents.sum():,} document{'s' * int(documents.sum() != 1)}, {tokens.sum():,} tokens"]
    if len(used := np.flatnonzero(documents)):
        longest = max(record.longest for record in records)
        lines[0] += f"; mean length {tokens.sum() / documents.sum():,.0f}, longest {longest:,}"
        lines.append(f"{'length from':>13}{'documents':>16}{'tokens':>20}{'tokens from here up':>22}")
        for k in range(used[0], used[-1] + 1):
            lines.append(f"{2**k:>13,}{documents[k]:>16,}{tokens[k]:>20,}{tokens[k:].sum() / tokens.sum():>22.1%}")
    empty, broken = sum(record.empty for record in records), sum(record.broken for record in records)
    chats = [record.conversations for record in records if record.conversations]
    if chats and tokens.sum():
        lines.append(f"Learned: {sum(stored.learned for stored in chats) / tokens.sum():.1%} of the tokens")
    if empty or broken:
        lines.append(f"Skipped: {broken:,} broken records, {empty:,} {'without an answer' if chats else 'empty texts'}")
    return "\n".join(lines)
