"""What the loader needs to know of checkpoints: their names, their configs, and the stages that they are of."""

import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...parallel_state.errors import Refusal
from ...parallel_state.textfiles import read_text
from .yaml_reader import read_yaml

MANIFEST, CONFIG, STATE = "manifest.json", "config.yaml", "state.json"
STAGE_NAME = re.compile(r"\w[\w-]{0,63}", re.ASCII)
MAX_MANIFEST_BYTES = 64 * 2**20


def step_of(path: Path) -> int | None:
    match = re.fullmatch(r"step-([0-9]{6,19})", path.name)
    return int(match[1]) if match else None


def by_step(entries: Iterable[Path]) -> dict[int, Path]:
    """Returns the checkpoints among a folder's entries, oldest first."""
    found = {step: entry for entry in entries if (step := step_of(entry)) is not None}
    return dict(sorted(found.items()))


def newest_first(run_dir: Path) -> list[Path]:
    """Returns a run's checkpoints. A folder that cannot be read has none; whatever opens the run says why."""
    with suppress(OSError, ValueError):
        return list(reversed(by_step(run_dir.glob("checkpoints/step-*")).values()))
    return []


def rollback_marker(step: int) -> str:
    """Names the file, among a run's checkpoints, that says that a rollback is done."""
    return f"rolled-back-to-step-{step:06d}"


def resumed_from(run_dir: Path, rollback_to: str | None) -> Path | None:
    """Returns the checkpoint that a start will resume from, unless that is corrupt."""
    saved = newest_first(run_dir)
    if saved and rollback_to and (number := re.fullmatch(r"(?:step-)?([0-9]{1,19})", Path(rollback_to).name)):
        is_done = (saved[0].parent / rollback_marker(int(number[1]))).exists()
        saved = [path for path in saved if is_done or step_of(path) == int(number[1])]
    return next(iter(saved), None)


def stored_config(checkpoint: Path) -> Any:
    """Reads the manifest's config, since `config.yaml` may be edited. Reading the weights reports any corruption."""
    with suppress(OSError, Refusal, ValueError, LookupError, TypeError, RecursionError):
        if (checkpoint / MANIFEST).is_file():
            return json.loads(read_text(checkpoint / MANIFEST, MAX_MANIFEST_BYTES))["config"]
    return None


def stored_batches(checkpoint: Path) -> list[tuple[int, int]]:
    """Reads the `past` of a checkpoint's `Timetable`. Resuming from it reports any corruption."""
    with suppress(OSError, Refusal, ValueError, LookupError, TypeError, RecursionError):
        marks = json.loads(read_text(checkpoint / STATE, MAX_MANIFEST_BYTES))["batches"]
        return [(int(step), int(samples)) for step, samples in marks]
    return []


def final_checkpoint(run_dir: str, steps: int) -> str:
    return os.path.join(run_dir, "checkpoints", f"step-{steps:06d}")


def stage_folders(folder: Path) -> list[Path]:
    """Returns the folders of a recipe's stages in their order, whether they exist or not. Other folders have none."""
    with suppress(OSError, Refusal, LookupError, TypeError, ValueError):
        if (folder / CONFIG).is_file() and "\nstages:" in (text := read_text(folder / CONFIG, MAX_MANIFEST_BYTES)):
            stages = read_yaml(text, CONFIG)["stages"]
            return [folder / each["name"] for each in stages if each["resolved"] and STAGE_NAME.fullmatch(each["name"])]
    return []


def is_a_stage(run_dir: Path) -> bool:
    return run_dir in stage_folders(run_dir.parent)


def value_at(values: Any, key: str) -> Any:
    """Returns the value of a dotted key in a config that has not been checked, or None."""
    for name in key.split("."):
        values = values.get(name) if isinstance(values, dict) else None
    return values
