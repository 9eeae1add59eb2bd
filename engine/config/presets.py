"""Finds the file that a config's name means: a file, or else a preset."""

import difflib
import os
import re
from importlib import resources
from pathlib import Path

from ...parallel_state.errors import Refusal
from .keys import shown

PRESETS = Path(str(resources.files("ithaca.configs")))


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


def find(source: str, folder: Path, origin: str = "") -> Path:
    """Returns the file that `source` means: one in `folder`, else a preset."""
    path = folder / os.path.expanduser(source)
    if os.path.exists(path) and not os.path.isdir(path):
        return path
    if source.lower() in preset_names():
        return PRESETS / f"{source.lower()}.yaml"
    if os.path.isdir(path):
        advice = f"give a YAML file, such as {path / 'config.yaml'}"
        if os.path.exists(path / "config.json"):
            advice = f"for a Hugging Face model, give a YAML file or a preset, and model.hf={path}"
        raise Refusal(f"{origin}{shown(source)} is a folder, not a config; {advice}")
    nearby = [source + suffix for suffix in (".yaml", ".yml") if os.path.exists(f"{path}{suffix}")]
    on_the_hub = bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", source)) and path.suffix not in (".yaml", ".yml")
    nearby += difflib.get_close_matches(source[:200], preset_names(), 1)
    raise Refusal(
        f"{origin}{shown(source)} is neither a file (looked for {shown(os.path.abspath(path))}) nor a preset; "
        + (f"did you mean {nearby[0]}? The" if nearby else "the")
        + f" presets are {', '.join(preset_names())}"
        + f". For a model on the hub, give a preset and model.hf={source[:200]} model.init=pretrained" * on_the_hub
    )
