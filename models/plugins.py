"""Loads plugins: those that are installed, and those that the command line names. A config never causes an import."""

import json
import os
import sys
import traceback
import zlib
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from functools import cache, partial
from importlib import import_module
from importlib.metadata import EntryPoints, entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from ..parallel_state.errors import Refusal
from ..parallel_state.paths import local_path

GROUP = "ithaca.plugins"
VARIABLE = "ITHACA_PLUGINS"  # It carries the command line's plugins to the ranks, as a JSON list.

_faults: dict[str, str | None] = {}  # Each plugin that was tried has None, or why it could not be loaded.


def named_plugins() -> list[str]:
    """Returns the command line's plugins: modules, and files, which end in `.py`."""
    return _parse(os.environ.get(VARIABLE) or "[]")


def add_plugins(names: Iterable[str]) -> None:
    """Names them for this process and for all that it starts, in any folder. Nothing is imported yet."""
    os.environ[VARIABLE] = json.dumps(list(dict.fromkeys([*named_plugins(), *map(_checked, names)])))


def load_plugins() -> None:
    """Each is loaded once, whatever the config names. One that failed is refused at every call."""
    for entry in _installed():
        package = entry.dist.name if entry.dist else entry.name
        _load(entry.value, entry.module, entry.load, f"Mend it, or remove it with `pip uninstall {package}`.")
    for name in named_plugins():
        if name.endswith(".py"):
            module = f"ithaca_plugin_{Path(name).stem.replace('.', '_')}_{zlib.crc32(os.fsencode(name)):08x}"
            _load(name, module, partial(_import_file, name, module), "Mend it, or leave it out.")
        else:
            way_out = "--plugin takes a file that ends in .py, or a module that is installed or on PYTHONPATH."
            _load(name, name, partial(import_module, name), way_out)


def describe_error(error: BaseException, module: str) -> str:
    """Describes the error of a plugin's code, with the last line that ran in the package of `module`."""
    package, place = module.partition(".")[0], ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").partition(".")[0] == package:
            place = f"{frame.f_code.co_filename}, line {line}: "
    if isinstance(error, SyntaxError):
        return f"{error.filename}, line {error.lineno}: {type(error).__name__}: {error.msg}"
    return f"{place}{type(error).__name__}: {str(error).rstrip('.')}"


@cache
def _installed() -> EntryPoints:
    return entry_points(group=GROUP)


@cache
def _parse(text: str) -> list[str]:
    try:
        return TypeAdapter(list[str]).validate_json(text)
    except ValidationError:
        raise Refusal(f"{VARIABLE}={text!r} is not a JSON list of plugins. Unset it, and use --plugin.") from None


def _checked(name: str) -> str:
    if all(part.isidentifier() for part in name.split(".")) and not name.endswith(".py"):
        return name
    path = os.path.abspath(local_path(name, "--plugin"))
    if not (path.endswith(".py") and os.path.isfile(path)):
        raise Refusal(f"--plugin {name!r} is neither a module's name nor a file that ends in .py (looked for {path}).")
    return path


def _load(name: str, module: str, load: Callable[[], object], way_out: str) -> None:
    if name not in _faults:
        _faults[name] = None
        try:
            with redirect_stdout(sys.stderr):  # Scripts read a job's id or JSON from standard output.
                load()
        except (Exception, SystemExit) as error:
            _faults[name] = f"the plugin {name} could not be loaded: {describe_error(error, module)}. {way_out}"
    if fault := _faults[name]:
        raise Refusal(fault)


def _import_file(path: str, name: str) -> None:
    spec = spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
