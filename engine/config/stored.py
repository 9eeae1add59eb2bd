"""Reads, without checking them, the configs that are stored with checkpoints and recipes."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...parallel_state.errors import Refusal
from ...parallel_state.textfiles import read_text
from ..storage.checkpoints import CONFIG, LINK, MANIFEST, MAX_MANIFEST_BYTES, STAGES, STATE, read_small, step_of
from ..storage.locations import Location, is_present, locate
from .yaml_reader import read_yaml

STAGE_NAME = re.compile(r"\w[\w-]{0,63}", re.ASCII)


def stored_config(checkpoint: Location) -> Any:
    """Reads the manifest's config, since `config.yaml` may be edited. Reading the weights reports any corruption."""
    with suppress(OSError, Refusal, ValueError, LookupError, TypeError, RecursionError):
        return json.loads(read_small(checkpoint / MANIFEST))["config"]
    return None


def stored_batches(checkpoint: Location) -> list[tuple[int, int]]:
    """Reads the `past` of a checkpoint's `Timetable`. Resuming from it reports any corruption."""
    with suppress(OSError, Refusal, ValueError, LookupError, TypeError, RecursionError):
        marks = json.loads(read_small(checkpoint / STATE))["batches"]
        return [(int(step), int(samples)) for step, samples in marks]
    return []


def stage_folders(folder: Location) -> list[Path]:
    """Returns the folders of a recipe's stages in their order, whether they exist or not. Other folders have none."""
    if not isinstance(folder, Path):
        return []
    with suppress(OSError, Refusal, LookupError, TypeError, ValueError):
        if (folder / CONFIG).is_file() and "\nstages:" in (text := read_text(folder / CONFIG, MAX_MANIFEST_BYTES)):
            stages = read_yaml(text, CONFIG)["stages"]
            return [folder / each["name"] for each in stages if each["resolved"] and STAGE_NAME.fullmatch(each["name"])]
    return []


def saved_stages(recipe: Location) -> list[Location]:
    """Returns where each stage's checkpoints are found, given a recipe's folder or its `checkpoint.dir`.

    A node's own folder may know nothing of a stage that ran elsewhere, so `checkpoint.dir` then stands in.
    """
    if step_of(recipe) is not None:
        return []
    with suppress(OSError, Refusal, ValueError):
        if not (folders := stage_folders(recipe)):
            names = read_small(recipe / STAGES).decode().split()
            return [recipe / name for name in names if STAGE_NAME.fullmatch(name)]
        place = value_at(read_yaml(read_text(folders[0].parent / CONFIG, MAX_MANIFEST_BYTES), CONFIG), "checkpoint.dir")
        if isinstance(place, str) and place != "null":
            return [it if is_present(it / LINK) else locate(place) / it.name for it in folders]
        return [*folders]
    return []


def is_a_stage(run_dir: Path) -> bool:
    return run_dir in stage_folders(run_dir.parent)


def value_at(values: Any, key: str) -> Any:
    """Returns the value of a dotted key in a config that has not been checked, or None."""
    for name in key.split("."):
        values = values.get(name) if isinstance(values, dict) else None
    return values
