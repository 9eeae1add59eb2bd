import json
import re
import shutil
from pathlib import Path

import pytest
from rich.cells import cell_len

from ithaca.engine.config.dump import dump_config
from ithaca.engine.config.load import load_config
from ithaca.parallel_state.errors import Refusal
from ithaca.tools.compare import compare
from tests.tools.test_cli import ithaca


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_run(name, *overrides, batches=(100,) * 10, rows=None):
    """The loss falls in a line with the tokens, so runs with other batches agree wherever they are aligned."""
    Path(name).mkdir(parents=True)
    config = load_config("tiny", ["train.steps=10", *overrides])
    config.run.dir = name
    Path(name, "config.yaml").write_text(dump_config(config))
    lines, tokens = [], 0
    for step, batch in enumerate(batches, 1):
        tokens += batch
        row = {"step": step, "loss": 9 - (tokens - batch / 2) / 1000, "tokens": tokens, "step_s": 30}
        row |= {"tokens_per_s": 10 if step == 1 else 1234, "peak_memory_bytes": 2**30 * (3 if step == 2 else 1)}
        lines.append(json.dumps(row | (rows or {}).get(step, {})) + "\n")
    if lines:
        Path(name, "metrics.jsonl").write_text("".join(lines))
    return Path(name)


@pytest.fixture
def table(capsys):
    def of(*paths):
        compare([Path(path) for path in paths])
        of.out, of.err = capsys.readouterr()
        rows = [re.split(r"\s{2,}", line) for line in of.out.splitlines() if line]
        return {label: cells for label, *cells in rows}

    return of


def keys_in(rows):
    return {label: cells for label, cells in rows.items() if re.match(r"\w+\.\S+$", label)}


def test_the_keys_that_differ_and_what_each_run_reached(table):
    blend = "data.train=[{path: web, weight: %s}, {path: code, weight: 1}]"
    make_run(
        "a", blend % 3, "log.wandb.name=x", rows={4: {"valid_loss": 3}, 8: {"valid_loss": 4}, 5: {"skipped": True}}
    )
    make_run("b", blend % 2, "log.wandb.name=y", "optimizer.lr=1e-3", batches=[100] * 6, rows={6: {"valid_loss": 2}})
    rows = table("a", "b")
    assert keys_in(rows) == {"data.train[0].weight": ["3.0", "2.0"], "optimizer.lr": ["0.003", "0.001"]}
    assert {
        "": ["a", "b"],
        "steps": ["10", "6 of 10"],
        "tokens": ["1,000", "600"],
        "final loss": ["8.0500", "8.4500"],
        "last valid_loss": ["4.0000", "2.0000"],
        "best valid_loss": ["3.0000", "2.0000"],
        "valid_loss at 600 tokens": ["~3.5000", "2.0000"],
        "skipped steps": ["1", "0"],
        "tokens/s, median": ["1,234", "1,234"],
        "peak memory": ["3.00 GiB", "3.00 GiB"],
        "training time": ["0:05:00", "0:03:00"],
    }.items() <= rows.items()


def test_losses_are_aligned_by_tokens(table):
    make_run("small", batches=[10] * 160)
    make_run("ramp", batches=[50] * 8 + [200] * 2)
    metrics = make_run("copied", batches=[100] * 20) / "metrics.jsonl"
    metrics.write_text("".join(metrics.read_text().splitlines(keepends=True)[10:]))
    rows = table("small", "ramp")
    losses = {200: "8.8250", 400: "8.6250", 600: "8.5000", 800: "8.3000"}
    assert {label: cells for label, cells in rows.items() if label.startswith("loss at")} == {
        f"loss at {tokens} tokens": [loss, loss] for tokens, loss in losses.items()
    }
    rows = table("small", "ramp", "copied")
    assert rows["loss at 800 tokens"] == ["8.3000", "8.3000", "-"]
    assert rows["loss at 1,600 tokens"] == ["7.4500", "-", "7.4500"]


def test_runs_that_are_under_way_broken_or_not_begun(table):
    with (make_run("torn") / "metrics.jsonl").open("a") as file:
        file.write('{"step": 11, "loss": 0.')
    make_run("diverged", rows={10: {"loss": None}})
    make_run("queued", batches=[])
    (make_run("edited") / "config.yaml").write_text("model: [")
    (make_run("array") / "metrics.jsonl").write_text('[{"step": 1, "loss": 2}]\n')
    make_run("gap", rows={3: {"step": "three"}})
    assert table("array", "gap")["steps"] == ["no metrics", "10"]
    assert "array/metrics.jsonl has no row" in table.err and "lacks 1 of the steps from 1 to 10" in table.err
    rows = table("torn", "diverged", "queued", "edited")
    assert rows["steps"] == ["10", "10", "no metrics", "10"] and not keys_in(rows)
    assert rows["final loss"] == rows["loss at 1,000 tokens"] == ["8.0500", "not finite", "-", "8.0500"]
    assert "edited/config.yaml" in table.err and "not compared" in table.err and "metrics" not in table.err


def test_a_key_that_an_earlier_release_lacked_counts_only_away_from_its_default(table):
    old = shutil.copytree(Path(__file__).parents[1] / "engine/format_1/run", "old")
    text = Path(old, "config.yaml").read_text()
    Path(old, "config.yaml").write_text(text.replace("environment: {}", "environment: {TOKEN: secret}"))
    Path("new").mkdir()
    Path("new/config.yaml").write_text(dump_config(load_config("old/config.yaml", ["eval.every=7"])))
    Path("new/config.yaml").write_text(Path("new/config.yaml").read_text().replace("minutes: 25.0", "minutes: null"))
    assert keys_in(table("old", "new")) == {"eval.every": ["-", "7"]}
    Path(old, "config.yaml").unlink()
    assert keys_in(table("old", "new")) == {"eval.every": ["-", "7"]} and "those of step-000004" in table.err


def test_folders_of_runs_and_runs_of_one_name(table):
    for name in ("first/base", "first/long", "second/base"):
        make_run(name)
    Path("first/config.yaml").write_text(
        "run: {}\nstages: [{name: long, resolved: true}, {name: base, resolved: true}]"
    )
    Path("notes").mkdir()
    assert table("first", "second/base/metrics.jsonl", "notes", "first/long")[""] == [
        "long",
        "first/base",
        "second/base",
    ]
    assert "notes holds no run" in table.err and "differ in no key" in table.out
    for path, message in ("notes", "holds no run"), ("gone", "does not exist"):
        with pytest.raises(Refusal, match=message):
            table(path)


def test_a_narrow_terminal_gets_blocks_and_loses_nothing(table, monkeypatch):
    names = [f"実験-{number}" for number in range(9)]
    for number, name in enumerate(names):
        make_run(name, f"train.seed={number}", f"data.train={'x' * 50}{number}")
    assert table(*names)["train.seed"] == list(map(str, range(9)))
    monkeypatch.setenv("COLUMNS", "60")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    table(*names)
    assert 50 < max(map(cell_len, table.out.splitlines())) <= 60 and table.out.count("x") == 9 * 50
    assert re.findall(r"実験-\d", table.out) == names


def test_it_needs_neither_torch_nor_plugins_and_shows_control_characters_as_text(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    make_run("Ιθάκη")
    config = make_run("b\x1b[2J\n") / "config.yaml"
    config.write_text(config.read_text().replace("name: adamw", 'name: "[red]lion\\e]0;"\n  momentum: 0.9'))
    result, errors, imported = ithaca("compare", ".")
    assert (result.returncode, errors) == (0, []) and "torch" not in imported
    assert r"b\x1b[2J\n" in result.stdout and r"[red]lion\x1b]0;" in result.stdout and "\x1b" not in result.stdout
    assert re.search(r"optimizer\.momentum +0\.9 +-", result.stdout)
