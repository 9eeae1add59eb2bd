"""The shape of the source, and what a user gets by installing it."""

import ast
import graphlib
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
# Each of the engine's packages imports only earlier ones.
PACKAGES = [
    *["storage", "optim", "config", "job", "watch", "checkpoint", "data", "prepare", "plan", "runtime", "weights"],
    *["generation", "evaluation", "export", "training", "diagnostics", "cluster", "doctor"],
]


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


@pytest.fixture(scope="module")
def imports():
    """The modules that each module imports, also inside a function, for type checking, or lazily through its stub."""
    files = [path for layer in LAYERS for path in (ROOT / layer).rglob("*") if path.suffix in (".py", ".pyi")]
    names = {path: ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__") for path in files}
    found = {name: set() for name in names.values()}
    for path, name in names.items():
        for imported in imported_modules(path):
            whole = imported.removeprefix("ithaca.")
            if imported != whole:
                found[name].add(whole if whole in found else whole.rpartition(".")[0])
    return found


def test_the_engine_has_only_the_listed_packages():
    entries = {path.relative_to(ROOT / "engine").parts[0] for path in (ROOT / "engine").rglob("*.py")}
    assert entries == {"__init__.py", *PACKAGES}


def test_the_engines_packages_import_only_earlier_ones(imports):
    def place(module):
        layer, package, *_ = [*module.split("."), None]
        return -1 if layer != "engine" else PACKAGES.index(package) if package else len(PACKAGES)

    in_engine = [module for module in imports if module.startswith("engine.")]
    upward = [f"{a} imports {b}" for a in in_engine for b in imports[a] if place(b) > place(a)]
    assert not upward, "\n".join(upward)


def test_no_modules_import_each_other_in_a_circle(imports):
    graphlib.TopologicalSorter(imports).prepare()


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
