"""Holds up checkpoint writers from outside, through an audit hook. A hook stays for good: use child processes."""

import os
import sys
import time
from pathlib import Path


def slow_down(seconds=0.0, gate=None):
    """Before it reads any value, each writer in this process sleeps, and then waits while the file `gate` exists."""

    def hook(event, args):
        if event == "open" and os.path.basename(str(args[0])).startswith("shard-") and "w" in (args[1] or ""):
            time.sleep(seconds)
            while gate and os.path.exists(gate):
                time.sleep(0.01)

    sys.addaudithook(hook)


def slow_writer_env(folder, seconds=0.0, gate=None):
    """Environment variables that do the same in a subprocess and all its ranks. `folder` is a scratch folder."""
    site = Path(folder, "slow-writer")
    site.mkdir(parents=True, exist_ok=True)
    call = f"slow_down({seconds!r}, {gate and str(gate)!r})"
    (site / "sitecustomize.py").write_text(f"{Path(__file__).read_text()}\n{call}\n")
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))}


def is_writing(run_dir):
    """Whether a save has begun and is not yet whole."""
    return any(Path(run_dir, "checkpoints").glob(".unfinished-step-*"))
