"""The shape of the source, and what a user gets by installing it."""

import ast
import importlib
import json
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = ["parallel_state", "models", "engine", "tools"]


def imported_modules(path):
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = ["ithaca", *package[: len(package) - node.level + 1]] if node.level else []
            yield from (".".join(filter(None, [*base, node.module, alias.name])) for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down_and_torchs_private_names_stay_in_one_file(layer):
    above = tuple(f"ithaca.{name}" for name in LAYERS[LAYERS.index(layer) + 1 :])
    for path in (ROOT / layer).rglob("*.py"):
        for module in imported_modules(path):
            assert not module.startswith((*above, "tests", "benchmarks")), f"{path} imports {module}"
            assert path.name == "torch_private.py" or not (module.startswith("torch") and "._" in module), path


@pytest.mark.parametrize("layer", LAYERS[:3])
def test_every_public_name_exists(layer):
    package = importlib.import_module(f"ithaca.{layer}")
    assert package.__all__ and all(getattr(package, name) for name in package.__all__)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout_it_trains(tmp_path, source):
    def run(*command, **options):
        return subprocess.run([str(part) for part in command], check=True, **{"cwd": tmp_path} | options)

    copy = tmp_path / "source"
    shutil.copytree(
        ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "runs", "tests")
    )
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", copy, stdout=subprocess.DEVNULL)
        target = next(copy.glob("dist/*.whl"))
    else:
        for command in (
            ["init", "-q"],
            ["add", "."],
            ["-c", "user.name=t", "-c", "user.email=t@t", "commit", "-qm", "t"],
        ):
            run("git", *command, cwd=copy)
        target = f"git+{copy.as_uri()}"
    # The new environment borrows this one's dependencies by path, which leaves out the editable install's hook.
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    (next(tmp_path.glob("env/lib/*/site-packages")) / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    run(python, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--ignore-installed", target)
    shutil.rmtree(copy)
    where = run(python, "-c", "import ithaca.engine as e; print(e.__file__)", capture_output=True, text=True).stdout
    assert where.startswith(str(tmp_path / "env"))
    run(tmp_path / "env/bin/ithaca", "train", "tiny", "--nproc", "2", "run.stop_at_step=2", "train.device=cpu")
    assert json.loads((tmp_path / "runs/tiny/metrics.jsonl").read_text().splitlines()[-1])["step"] == 2
