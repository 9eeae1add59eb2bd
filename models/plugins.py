"""Loads plugins: those that are installed, and those that the command line names. A config never causes an import."""

import json
import os
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

from ..parallel_state.errors import Refusal

GROUP = "ithaca.plugins"
VARIABLE = "ITHACA_PLUGINS"  # It carries the command line's plugins to the ranks, as a JSON list.

_loaded: set[str] = set()


def load_plugins() -> None:
    """Each is loaded once, whatever the config names."""
    if GROUP not in _loaded:
        _loaded.add(GROUP)
        for entry in entry_points(group=GROUP):
            package = entry.dist.name if entry.dist else entry.name
            _load(entry.value, entry.load, f"Mend it, or remove it with `pip uninstall {package}`.")
    for name in json.loads(os.environ.get(VARIABLE, "[]")):
        if name not in _loaded:
            _loaded.add(name)
            load = partial(_import_file if name.endswith(".py") else import_module, name)
            _load(name, load, "--plugin takes a Python file, or the name of a module on the path.")


def _load(name: str, load: Callable[[], object], way_out: str) -> None:
    try:
        load()
    except Exception as error:
        raise Refusal(f"the plugin {name} could not be loaded: {type(error).__name__}: {error}. {way_out}") from error


def _import_file(path: str) -> None:
    spec = spec_from_file_location(f"ithaca_plugin_{Path(path).stem}", path)
    assert spec and spec.loader
    sys.modules[spec.name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
