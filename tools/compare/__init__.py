"""`ithaca compare` shows runs side by side. It changes nothing, and needs neither torch nor a run's plugins."""

import shutil
import sys
from pathlib import Path

from ...engine.job.report import show
from .columns import side_by_side
from .figures import figures
from .keys import differing_keys
from .runs import read_runs

UNLIMITED = 10**6


def compare(paths: list[Path]) -> None:
    runs = read_runs(paths)
    keys = differing_keys([run.config for run in runs])
    # In a file or a pipe, a row stays on one line however long it is.
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else UNLIMITED
    text = side_by_side([run.name for run in runs], [keys, *figures(runs)], width)
    encoding = sys.stdout.encoding or "utf-8"
    show(text.encode(encoding, "replace").decode(encoding))  # A batch job may have an ASCII locale.
    if not keys and sum(bool(run.config) for run in runs) > 1:
        show("\nThe configs differ in no key.")
