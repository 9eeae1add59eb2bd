"""Whole runs that go wrong: what they keep, what they save, and what they leave alone."""

import math
import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch.distributed as dist

from ithaca.engine.cluster.inputs import check_export
from ithaca.engine.config.load import load_config
from ithaca.engine.evaluation.weights import for_its_weights
from ithaca.engine.job.status import FOLDER_VARIABLE, Status, read_statuses
from ithaca.engine.job.team import Team
from ithaca.engine.runtime.trainer import Trainer
from ithaca.engine.watch.metrics_file import MetricsFile
from ithaca.parallel_state import Failure, Refusal
from ithaca.tools.checkpoints import checkpoints
from tests.engine.checkpoint.helpers import files_under, steps_in
from tests.engine.runs import column, rank_train, run, run_config, stored, write_corpus
from tests.engine.test_loop import FORMAT_1, train_with_bad_gradients
from tests.oracle import transformers_model
from tests.ranks import run_ranks

SHORT = {"train": {"steps": 3}, "checkpoint": {"every": 1}}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    run(folder, "run", **SHORT)
    return folder


@pytest.fixture
def folder(finished, tmp_path):
    """Holds a copy of `run`, which has finished its 3 steps and reads the original's corpus."""
    return shutil.copytree(finished, tmp_path, dirs_exist_ok=True)


def train(source, *overrides):
    return run_ranks(1, rank_train, load_config(source, overrides))[0]


def record(run_dir):
    return {path: content for path, content in files_under(run_dir).items() if ".lock" not in path.parts}


def test_a_diverged_run_stops_and_its_advice_works(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))
    settings = {"train": {"steps": 24, "micro_batch": 4}, "checkpoint": {"every": 2, "keep": 1}}
    run(tmp_path, "run", run={"stop_at_step": 6}, **settings)
    settings["optimizer"] = {"lr": 30}
    assert "jumps from 0.000978 at step 6 to 28.5 at step 7" in run(
        tmp_path, "run", run={"stop_at_step": 10}, **settings
    )
    with pytest.raises(Failure, match=r"(?s)has diverged.*last sound checkpoint is .*step-000006") as alarm:
        run(tmp_path, "run", **settings)
    assert Status.DIVERGED in read_statuses(tmp_path) and len(steps_in(tmp_path / "run")) == 2
    checkpoints(tmp_path / "run", verify=False)
    assert [line.split(", ")[-1] for line in capsys.readouterr().out.splitlines()[1:]] == ["last sound", "diverging"]
    stage = {"train": {"steps": 4}, "checkpoint": {"every": 0}}
    with pytest.raises(Refusal, match=r"saved while its run diverged.*last sound one"):
        run(tmp_path, "stage", model={"init": str(tmp_path / "run")}, **stage)
    with pytest.raises(Failure, match="has diverged"):
        run(tmp_path, "stage", model={"init": str(max((tmp_path / "run/checkpoints").glob("step-*")))}, **stage)
    _, _, *words = shlex.split(str(alarm.value).rpartition(": ")[2])
    assert "Finished" in train(*words, "optimizer.lr=1e-3", "train.steps=8")


def test_skipped_steps_save_what_was_sound_and_never_count_as_finishing(tmp_path):
    with pytest.raises(Failure, match="2 steps in a row were skipped"):
        config = run_config(tmp_path, "all", train={"steps": 2})
        run_ranks(2, train_with_bad_gradients, config, dict.fromkeys([1, 2], math.nan))
    with pytest.raises(Failure, match="Step 3 is saved"):
        config = run_config(tmp_path, "some", optimizer={"max_skipped_steps": 2})
        run_ranks(2, train_with_bad_gradients, config, dict.fromkeys([2, 3], math.nan))
    assert steps_in(tmp_path / "all") == [] and stored(tmp_path / "some")[1]["updates"] == 1


@pytest.mark.parametrize(
    ("ranks", "sections"), [(2, {"parallel": {"pp": 2}}), (1, {"lora": {"rank": 2, "quantize": "nf4"}})]
)
def test_weights_that_are_not_finite_are_named(tmp_path, ranks, sections):
    transformers_model(run_config(tmp_path, "x").model).save_pretrained(tmp_path / "hf")
    weights = safetensors.torch.load_file(file := tmp_path / "hf/model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"][3, 3] = math.nan
    safetensors.torch.save_file({name: weight.clone() for name, weight in weights.items()}, file)
    config = run_config(tmp_path, "run", **sections)
    config.model.hf, config.model.init = str(tmp_path / "hf"), "pretrained"
    with pytest.raises(Refusal, match=r"not finite.*in model\.layers\.1\.mlp\.up_proj\.weight\."):
        run_ranks(ranks, rank_train, config)


def test_adapters_pin_their_base_and_a_stage_lets_go(folder, capsys):
    run(folder, "lora", model={"init": str(folder / "run")}, lora={"rank": 2}, train={"steps": 1})
    run(folder, "stage", model={"init": str(folder / "run/checkpoints/step-000002")}, train={"steps": 1})
    said = run(folder, "run", train={"steps": 6}, checkpoint={"every": 1, "keep": 2})
    assert steps_in(folder / "run") == [3, 5, 6] and "jumps" not in said
    checkpoints(folder / "run", verify=False)
    line = capsys.readouterr().out.splitlines()[-1]
    assert line.startswith(f"step-000003 is pinned for {folder / 'lora'}; ") and Path(line.split()[-1]).is_file()


def test_raising_the_steps_shows_the_jump_in_the_rate(tmp_path):
    run(tmp_path, "run", train={"steps": 3}, optimizer={"warmup_steps": 0})
    said = run(tmp_path, "run", train={"steps": 30}, optimizer={"warmup_steps": 0}, run={"stop_at_step": 4})
    before, after = column(tmp_path / "run", "lr")[2:]
    assert after > 5 * before and f"jumps from {before:.3g} at step 3 to {after:.3g} at step 4" in said


def train_out_of_memory(config):
    Trainer.compute_gradients = lambda *_: pytest.fail("the first step fails")
    rank_train(config)


def test_a_start_that_trains_nothing_changes_nothing(folder, finished):
    source, before = folder / "run/config.yaml", record(folder / "run")
    assert "Nothing to do" in train(source, "train.micro_batch=1", "memory.mode=lean")
    with pytest.raises(Refusal, match=r"would train nothing, and its change of optimizer\.lr"):
        train(source, "optimizer.lr=0.5")
    with pytest.raises(Refusal, match=r"began with model\.init=random"):
        train(source, f"model.init={finished / 'run'}", "train.steps=4")
    with pytest.raises(BaseException, match="the first step fails"):
        run_ranks(1, train_out_of_memory, load_config(source, ["checkpoint.rollback_to=1", "checkpoint.keep=1"]))
    assert record(folder / "run") == before


def test_another_file_of_the_same_name_cannot_take_the_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)
    text = Path("run/config.yaml").read_text().partition("\nrun:")[0]
    for name, steps in ("a", 1), ("b", 2):
        Path(name).mkdir()
        Path(name, "config.yaml").write_text(text.replace("  steps: 3\n", f"  steps: {steps}\n"))
    train("a/config.yaml")
    with pytest.raises(Refusal, match=r"holds the run of a/config\.yaml, and b/config\.yaml differs.*train\.steps"):
        train("b/config.yaml")
    with pytest.raises(Refusal, match="holds the run of a/config"):
        for_its_weights(load_config("b/config.yaml"), Team())
    with pytest.raises(Refusal, match="holds the run of a/config"):
        check_export(load_config("b/config.yaml"), "hf", None, fetch_weights=False)
    assert (
        for_its_weights(load_config("a/config.yaml", ["eval.samples=1"]), Team()).config.eval.weights == "runs/config"
    )
    assert "Finished 2 steps" in train("b/config.yaml", "run.dir=runs/config")
    assert "Finished 3 steps" in train("a/config.yaml", "train.steps=3")


def test_a_copied_run_is_its_own(tmp_path, monkeypatch):
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    shutil.copytree("run", "copy")
    shutil.copytree("run/checkpoints/step-000004", "alone")
    Path("longer.yaml").write_text("extends: copy/config.yaml")
    for source in "copy/config.yaml", "copy/checkpoints/step-000004/config.yaml", "longer.yaml":
        assert load_config(source).run.dir == "copy"
    assert load_config("copy/config.yaml").checkpoint.every_minutes == 25
    assert load_config("alone/config.yaml").run.dir == "runs/alone"
    assert load_config("copy/config.yaml", ["run.dir=typed"]).run.dir == "typed"
    Path("copy/config.yaml").write_text(Path("copy/config.yaml").read_text().replace("dir: run\n", "dir: edited\n"))
    assert load_config("copy/config.yaml").run.dir == "edited"


def train_with_a_fault(config, fault):
    """From the second update on, rank 1 cannot read a corpus, or rank 0 cannot write the metrics."""
    update, updates = Trainer.update, []

    def fail_to_open(event, args):
        if event == "open" and len(updates) >= 2 and dist.get_rank() == 1 and Path(str(args[0])).stem == fault:
            raise FileNotFoundError(2, "No such file or directory", args[0])

    sys.addaudithook(fail_to_open)
    Trainer.update = lambda *args: updates.append(update(*args))
    if fault == "metrics":
        MetricsFile.sync = lambda _: os.fsync(2**20)  # No such descriptor is open.
    with pytest.raises(Failure) as caught:
        rank_train(config)
    return str(caught.value)


@pytest.mark.parametrize(
    ("fault", "sections"),
    [
        ("corpus", {"data": {"pack": True}}),
        ("held-out", {"eval": {"every": 2, "samples": 4}}),
        ("metrics", {"checkpoint": {"every": 2}}),
    ],
)
def test_a_fault_on_one_rank_ends_the_run_after_a_save(tmp_path, fault, sections):
    if fault == "held-out":
        sections = sections | {"data": {"valid": write_corpus(tmp_path / fault, seed=1)}}
    (message,) = set(run_ranks(2, train_with_a_fault, run_config(tmp_path, "run", **sections), fault))
    last = column(tmp_path / "run", "step")[-1]
    assert fault in message and f"Step {last} is saved" in message and steps_in(tmp_path / "run") == [last]
    if fault == "corpus":
        run(tmp_path, "run", **sections)
        run(tmp_path, "unbroken", **sections)
        assert column(tmp_path / "run", "loss") == pytest.approx(column(tmp_path / "unbroken", "loss"), abs=5e-6)
