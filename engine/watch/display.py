"""Shows a run on standard output: with a progress bar on a terminal, and as plain lines elsewhere."""

import io
import os
import sys
from collections import deque
from contextlib import suppress
from typing import IO, cast

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column, Table
from rich.text import Text

from ...parallel_state.escapes import escaped
from ..config.timetable import Timetable
from .metrics_file import Metrics

RECENT_STEPS = 50


class _Stdout(io.TextIOBase):
    """Neither a reader that has gone, as after `| head`, nor an ASCII locale is a reason to end a run."""

    def __init__(self) -> None:
        self._stream = sys.stdout or io.StringIO()

    @property
    def encoding(self) -> str:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self._stream.encoding or "utf-8"

    def isatty(self) -> bool:
        return self._stream.isatty()

    def write(self, text: str) -> int:
        try:
            self._stream.write(text.encode(self.encoding, "replace").decode(self.encoding))
            self._stream.flush()
        except BrokenPipeError:  # It stays broken, so spare every other print the same error.
            with suppress(OSError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
        except OSError:
            pass
        return len(text)


class Display:
    def __init__(self, total_steps: int, done_steps: int, every: int, timetable: Timetable | None = None) -> None:
        self._total_steps, self._done_steps, self._every, self._timetable = total_steps, done_steps, every, timetable
        self._out = _Stdout()
        on_terminal = self._out.isatty() and os.environ.get("TERM") not in ("dumb", "unknown")
        self._console = Console(file=cast(IO[str], self._out), force_terminal=True) if on_terminal else None
        self._bar: Progress | None = None
        self._recent_s: deque[float] = deque(maxlen=RECENT_STEPS)
        self._unshown = ""

    def summary(self, rows: dict[str, str]) -> None:
        if not self._console:
            width = max(map(len, rows), default=0)
            self._out.write("".join(escaped(f"{name:<{width}}  {value}") + "\n" for name, value in rows.items()))
            return
        table = Table.grid(Column(style="bold cyan", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
        for name, value in rows.items():
            table.add_row(Text(escaped(name)), Text(escaped(value)))
        self._console.print(table, "")

    def note(self, text: str) -> None:
        self._show_line()  # A step whose line was held back comes before the note about it.
        if self._console:
            self._console.print(Text(escaped(text)), soft_wrap=True)
        else:
            self._out.write(escaped(text) + "\n")

    def record(self, metrics: Metrics) -> None:
        step = metrics["step"]
        if step == self._done_steps + 2:  # The first step compiles and warms up, and says little of the rest.
            self._recent_s.clear()
        self._recent_s.append(metrics["step_s"])
        steps_left = self._timetable.steps_left(step) if self._timetable else self._total_steps - step
        left_s = steps_left * sum(self._recent_s) / len(self._recent_s)
        count, loss = f"step {step}/{self._total_steps}", f"loss {metrics['loss']:.4f}"
        speed = [f"{metrics['tokens_per_s']:,.0f} tok/s"]
        if metrics.get("mfu") is not None:
            speed.append(f"MFU {metrics['mfu']:.0%}")
        load = [f"expert load {metrics['experts/load']:.1f}×"] if "experts/load" in metrics else []
        rest = [*load, *speed, f"{metrics['peak_memory_bytes'] / 2**30:.2f} GiB", f"{duration(left_s)} left"]
        if self._console:
            self._draw(self._console, step, count, "  ".join([loss, *rest]))
        else:
            optimizer = [f"grad norm {metrics['grad_norm']:.3g}", f"lr {metrics['lr']:.2e}"]
            self._unshown = "  ".join([count, loss, *optimizer, *rest])
        if step % self._every == 0 or step in (self._done_steps + 1, self._total_steps):
            self._show_line()
        if "valid_loss" in metrics:
            losses = {key.partition("/")[2]: value for key, value in metrics.items() if key.startswith("valid_loss/")}
            by_source = f" ({', '.join(f'{name} {value:.4f}' for name, value in losses.items())})" * (len(losses) > 1)
            self.note(f"step {step} validation: loss {metrics['valid_loss']:.4f}{by_source}")

    def close(self) -> None:
        self._show_line()  # A run that stops early shows its last step too.
        if self._bar:
            self._bar.stop()

    def _show_line(self) -> None:
        line, self._unshown = self._unshown, ""
        if line:
            self.note(line)

    def _draw(self, console: Console, step: int, count: str, figures: str) -> None:
        if self._bar is None:
            self._bar = Progress(
                TextColumn("{task.description}", style="bold"),
                BarColumn(bar_width=None),
                TextColumn("{task.fields[figures]}"),
                console=console,
                expand=True,
                refresh_per_second=2,
                redirect_stderr=sys.stderr.isatty(),
            )
            self._bar.add_task(count, total=self._total_steps, completed=step, figures=figures)
            self._bar.start()
            console.show_cursor()  # Rich hides the cursor, and a rank that is killed could not bring it back.
        self._bar.update(self._bar.task_ids[0], description=count, completed=step, figures=figures)


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours // 24}d {hours % 24}h" if hours >= 24 else f"{hours}:{minutes:02}:{seconds:02}"
