"""`ithaca samples` shows which documents a step held, or will hold."""

import json
from contextlib import suppress
from itertools import chain, pairwise
from pathlib import Path

from ..engine.checkpoint import glance_at
from ..engine.checkpoint.folder import has_saved
from ..engine.config.load import load_config
from ..engine.config.stored import CONFIG, stage_folders
from ..engine.job.report import say, show
from ..engine.storage.checkpoints import MANIFEST
from ..engine.training.resume import Start
from ..engine.watch.metrics_file import NAME, parse_row
from ..engine.weights.inheritance import inherit
from ..engine.weights.source import ResumeSource
from ..parallel_state.errors import Refusal
from .stages import one_stage


def samples(source: str, overrides: list[str], step: int) -> None:
    if step < 1:
        raise Refusal(f"--step {step}: steps are counted from 1.")
    source, overrides = one_stage(source, overrides)
    folder = Path(source).expanduser()
    if (folder / CONFIG).is_file() and not (folder / MANIFEST).exists():  # It is a run, which may have moved.
        source, overrides = str(folder / CONFIG), [f"run.dir={json.dumps(str(folder))}", *overrides]
    config = inherit(load_config(source, overrides)).config
    if stage_folders(Path(config.run.dir).parent):
        say(f"These are the samples of the stage {Path(config.run.dir).name}. run.stage names another.")
    own = glance_at(config.saves_in) if has_saved(config.saves_in) else None
    start = Start(ResumeSource.find(config, own, glance_at))
    if step > start.timetable.steps:
        say(f"warning: the run ends before step {step}, at train.steps={start.timetable.steps}.")
    data, is_past = start.samples(), step <= start.done_steps
    indices = _recorded(config.run.dir, config.data.seq_len, step) if is_past else start.timetable.samples_of(step)
    for i in indices:
        show(f"sample {data.number(i)}")
        for span in data.documents(i):
            show(f"  {span.file}: document {span.document}, tokens [{span.start}, {span.stop})")
    # A list in a config replaces the one before it, so the earlier ranges have to be repeated.
    ranges = sorted({*config.data.skip_samples, (data.number(indices[0]), data.number(indices[-1]) + 1)})
    show(f"To leave step {step}'s samples out: data.skip_samples={json.dumps(ranges, separators=(',', ':'))}")


def _recorded(run_dir: str, seq_len: int, step: int) -> range:
    """Reads a past step's samples from the run's metrics, since the batch size may have changed."""
    path = Path(run_dir, NAME)
    with suppress(OSError, KeyError, TypeError), path.open("rb") as lines:
        rows = filter(None, map(parse_row, lines))
        for before, row in pairwise(chain([{"step": 0, "tokens": 0}], rows)):
            if (before["step"], row["step"]) == (step - 1, step):
                return range(before["tokens"] // seq_len, row["tokens"] // seq_len)
    raise Refusal(f"{path} has no readable record of step {step}. Restore that file, or ask for a later step.")
