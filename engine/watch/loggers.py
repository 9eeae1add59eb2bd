"""Logs to TensorBoard and wandb, each in a thread of its own, so that neither a fault nor a hang reaches the run."""

import importlib.util
import queue
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from pathlib import Path

from ...parallel_state.errors import Refusal
from ...parallel_state.textfiles import read_text
from ..config.run import LogConfig
from ..config.schema import Config
from .breakdown import LAYERS, not_finite, split_key
from .metrics_file import Metrics, last_rows
from .scores import PREFIX as SCORES

PATIENCE_S = 120
MAX_WAITING_ROWS = 100_000
WANDB_BUFFER_S = 120  # A job that is killed takes the rows that wandb had not yet written with it.


def _tagged(row: Metrics) -> Metrics:
    """Hundreds of charts by layer would bury the loss, so they get a section of their own, as scores do.

    A value that is not finite is only a gap in one of those charts, so one more chart counts them.
    """
    tagged = {name if name.startswith((LAYERS, SCORES)) else f"train/{name}": value for name, value in row.items()}
    return tagged | ({"train/not_finite": len(not_finite(row))} if any(map(split_key, row)) else {})


def _joint_charts(row: Metrics) -> dict[str, list[object]]:
    """Returns a chart of TensorBoard's "Custom Scalars" for each statistic, with a line for each layer or source."""
    prefixes = {pair[0]: key.removesuffix(pair[1]) for key in row if (pair := split_key(key))}
    return {name: ["Multiline", [f"(train/)?{re.escape(prefix)}"]] for name, prefix in prefixes.items()}


def log_to_tensorboard(run_dir: str, done_steps: int, rows: Iterable[Metrics]) -> None:
    from torch.utils.tensorboard import SummaryWriter

    # `purge_step` hides what an earlier start wrote from that step on.
    with SummaryWriter(str(Path(run_dir, "tensorboard")), purge_step=done_steps + 1) as writer:
        charts = {}
        for row in rows:
            if (joint := _joint_charts(row)).keys() - charts.keys():
                charts |= joint
                writer.add_custom_scalars({"by layer and source": charts})
            for tag, value in _tagged(row).items():
                if tag != "train/step" and isinstance(value, int | float):
                    writer.add_scalar(tag, value, row["step"])
            writer.flush()


def log_to_wandb(config: Config, done_steps: int, rows: Iterable[Metrics]) -> None:
    import wandb

    settings, folder = config.log.wandb, Path(config.run.dir).resolve()
    assert settings is not None
    unfinished = folder / "wandb-unfinished"
    lost = last_rows(folder, done_steps, WANDB_BUFFER_S) if unfinished.exists() else []
    unfinished.touch()
    # Given only to `init`, these would still prompt for a login. Saving the code would upload the checkout's diff,
    # which may hold `slurm.environment`. The command line that wandb records is a rank's, which has no overrides.
    wandb.setup(wandb.Settings(console="off", silent=True, save_code=False))
    run = wandb.init(
        id=_wandb_id(folder),
        resume="allow",
        project=settings.project,
        entity=settings.entity,
        name=settings.name or folder.name,
        mode=settings.mode,
        dir=folder,
    )
    run.config.update(config.model_dump(mode="json"), allow_val_change=True)
    # After a resume, wandb would drop a row whose `step=` it has passed. So the step is a metric, and the charts' axis.
    run.define_metric("train/step")
    run.define_metric("*", step_metric="train/step")
    received = run.summary.get("train/step", 0) if run.resumed else 0
    for row in chain((row for row in lost if row["step"] > received), rows):
        run.log(_tagged(row))
    run.finish()
    unfinished.unlink()


def _wandb_id(folder: Path) -> str:
    path = folder / "wandb-id.txt"
    if path.exists() and (kept := read_text(path, 2**20).strip()):
        return kept
    fresh = secrets.token_hex(8)
    path.write_text(fresh + "\n")
    return fresh


def check_loggers(log: LogConfig) -> None:
    for name in ("tensorboard", "wandb"):
        # A mere folder of that name, such as wandb leaves about, has a spec but no origin.
        if getattr(log, name) and not ((spec := importlib.util.find_spec(name)) and spec.origin):
            raise Refusal(
                f"log.{name} is on, but {name} is not installed. Run `pip install {name}`, or set log.{name}=false."
            )


class BackgroundLogger:
    """Runs a function that logs rows until they end. Only `close` waits for it, and only until its deadline."""

    def __init__(self, name: str, logger: Callable[[Iterable[Metrics]], None], note: Callable[[str], None]) -> None:
        self._name, self._note = name, note
        self._rows: queue.SimpleQueue[Metrics | None] = queue.SimpleQueue()
        self._busy_since: float | None = time.monotonic()
        self._error, self._complained = "", False
        self._thread = threading.Thread(target=self._work, args=(logger,), name=name, daemon=True)
        self._thread.start()

    def record(self, metrics: Metrics) -> None:
        busy_since = self._busy_since
        if self._error:
            self._complain(self._error)
            return
        if self._rows.qsize() < MAX_WAITING_ROWS:
            self._rows.put(metrics)
        else:
            self._complain(f"is {MAX_WAITING_ROWS:,} steps behind, and misses steps until it catches up")
        if busy_since is not None and time.monotonic() - busy_since > PATIENCE_S:
            self._complain(f"has not answered for {PATIENCE_S} s")

    def close(self, deadline: float) -> None:
        self._rows.put(None)
        self._thread.join(max(0, deadline - time.monotonic()))
        if self._error or self._thread.is_alive():
            self._complain(self._error or "did not finish in time, and may lack the last steps")

    def _work(self, logger: Callable[[Iterable[Metrics]], None]) -> None:
        try:
            logger(iter(self._next_row, None))
        except BaseException as error:
            self._error = f"failed and is now off ({type(error).__name__}: {' '.join(str(error).split())[:300]})"

    def _next_row(self) -> Metrics | None:
        self._busy_since = None
        row = self._rows.get()
        self._busy_since = time.monotonic()
        return row

    def _complain(self, what: str) -> None:
        if not self._complained:
            self._complained = True
            self._note(f"warning: {self._name} {what}. metrics.jsonl has every step.")


def start_loggers(config: Config, done_steps: int, note: Callable[[str], None]) -> list[BackgroundLogger]:
    known = {
        "tensorboard": partial(log_to_tensorboard, config.run.dir, done_steps),
        "wandb": partial(log_to_wandb, config, done_steps),  # It uploads the whole config.
    }
    return [BackgroundLogger(name, log, note) for name, log in known.items() if getattr(config.log, name)]
