"""Runs the commands of docs/tutorial.md as they stand, and looks for the output that it shows."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# The commands for a cluster are in block quotes, so their fences do not start a line.
STEP = re.compile(r"^```sh\n(.*?)^```\n\n```text\n(.*?)^```", re.DOTALL | re.MULTILINE)
DECIMAL = r"\d+\.\d+"
BETWEEN = "--- next step ---"


def matches(shown, line):
    """`...` stands for any text. Whole numbers must be equal, and decimals within 50% of those shown."""
    numbers, pattern = [], ""
    for part in re.split(rf"(\.\.\.|\s+|{DECIMAL})", shown.strip()):
        if re.fullmatch(DECIMAL, part):
            numbers.append(float(part))
            pattern += f"({DECIMAL})"
        else:
            pattern += ".*" if part == "..." else r"\s+" if part.isspace() else re.escape(part)
    found = re.fullmatch(pattern, line.strip())
    return bool(found) and [float(number) for number in found.groups()] == pytest.approx(numbers, rel=0.5)


def first_missing(shown, output):
    """Returns the first line shown that the output does not have, in that order."""
    lines = iter(output.splitlines())
    return next((each for each in shown.splitlines() if not any(matches(each, line) for line in lines)), None)


def test_output_is_compared_loosely_only_in_its_decimals():
    shown = "step 2: loss 0.10, ...\nDone"
    assert first_missing(shown, "start\nstep 2:  loss 0.1234, 5 tok/s\nmore\nDone") is None
    assert first_missing(shown, "Done\nstep 2: loss 0.10, 5 tok/s") == "Done"
    for wrong in "step 3: loss 0.10", "step 2: loss 0.20", "step 2: loss nan":
        assert first_missing(shown, f"{wrong}, 5 tok/s\nDone") == "step 2: loss 0.10, ..."


@pytest.mark.slow
def test_the_tutorial_runs_as_shown(tmp_path):
    page = (ROOT / "docs/tutorial.md").read_text("utf-8")
    steps = STEP.findall(page)
    assert 2 * len(steps) == len(re.findall(r"^```\w", page, re.MULTILINE)) > 0, "a block is neither run nor checked"

    (tmp_path / "examples").symlink_to(ROOT / "examples")
    prelude = f'python() {{ {shlex.quote(sys.executable)} "$@"; }}\nithaca() {{ python -m ithaca.tools "$@"; }}\n'
    script = prelude + f"echo {BETWEEN}\n".join(commands for commands, _ in steps)
    # With more threads, torch spins while another test holds a core.
    environment = os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=environment, text=True, **pipes)
    print(done.stdout)
    assert done.returncode == 0
    outputs = done.stdout.split(BETWEEN)
    missing = [first_missing(shown, output) for (_, shown), output in zip(steps, outputs, strict=True)]
    assert list(filter(None, missing)) == []
