"""A run neither forgets the checkpoints in its `checkpoint.dir` nor takes another run's."""

import json
import shutil
from pathlib import Path

import pytest

from ithaca.engine.checkpoint import open_checkpoint
from ithaca.engine.config.dump import dump_recipe
from ithaca.engine.config.load import load_config, load_recipe
from ithaca.parallel_state.errors import Refusal
from tests.engine.checkpoint.helpers import files_under
from tests.engine.runs import column, rank_train, run
from tests.ranks import run_ranks

SAVED = {"dir": "saved", "every": 2}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("original"))
        run(Path(), "a", checkpoint=SAVED, run={"stop_at_step": 4})
    return folder


@pytest.fixture(autouse=True)
def in_a_copy(original, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(original, tmp_path / "here"))
    for link in Path("a/.checkpoint-dir"), Path("saved/.run-dir"):
        link.write_text(link.read_text().replace(str(original), str(Path.cwd())))


@pytest.mark.parametrize(
    ("name", "checkpoint", "message"),
    [
        ("a", {}, r"a has saved .*saved/step-000004.*give checkpoint\.dir=.*saved"),
        ("a", {"dir": "typo"}, "would look in typo, which lacks that step"),
        ("b", SAVED, "holds the checkpoints of run.dir=.*/a, which is still there"),
        ("b/c", {"dir": "b"}, "holds run.dir=b/c"),
        ("b", {"dir": "saved/step-000002"}, "is in a checkpoint"),
    ],
)
def test_a_start_that_would_lose_or_take_checkpoints_is_refused(name, checkpoint, message):
    before = files_under("saved/step-000004"), column("a", "loss")
    with pytest.raises(Refusal, match=message):
        run(Path(), name, checkpoint=checkpoint)
    assert (files_under("saved/step-000004"), column("a", "loss")) == before


def test_on_a_new_disk_the_same_experiment_goes_on_with_its_curve_and_another_is_refused():
    before = column("a", "loss")
    shutil.rmtree("a")
    with pytest.raises(Refusal, match=r"differs from theirs in optimizer\.lr.*give run\.dir=.*/a\."):
        run(Path(), "b", checkpoint=SAVED, optimizer={"lr": 0.1})
    assert "restored from step-000004" in run(Path(), "b", checkpoint=SAVED)
    assert column("b", "loss")[:4] == before and open_checkpoint("b").step == 9


def test_a_run_with_no_step_left_gets_its_metrics_back():
    before = column("a", "loss")
    shutil.rmtree("a")
    assert "Nothing to do" in run(Path(), "a", checkpoint=SAVED, run={"stop_at_step": 4})
    assert column("a", "loss") == before


def test_a_place_that_is_not_mounted_or_cannot_be_read_does_not_restart_the_run():
    Path("saved").rename("away")
    for checkpoint in SAVED, {}:
        with pytest.raises(Refusal, match=r"a has saved checkpoints in .*saved, and this start finds none"):
            run(Path(), "a", checkpoint=checkpoint)
    assert len(column("a", "loss")) == 4


def test_a_run_of_the_same_name_in_another_working_directory_is_another_run(monkeypatch):
    place = str(Path("saved").resolve())
    monkeypatch.chdir("..")
    with pytest.raises(Refusal, match="which is still there"):
        run(Path(), "a", checkpoint={"dir": place})


def test_metrics_of_a_replaced_start_are_kept_beside_the_restored_ones():
    before, stale = column("a", "loss"), json.dumps({"step": 1, "loss": 9}) + "\n"
    Path("a/metrics.jsonl").write_text(stale)
    run(Path(), "a", checkpoint=SAVED)
    assert column("a", "loss")[:4] == before and Path("a/metrics.replaced.jsonl").read_text() == stale


def test_a_copy_of_the_checkpoints_is_a_run_of_its_own():
    shutil.copytree("saved", "copied")
    run(Path(), "b", checkpoint={"dir": "copied"}, optimizer={"lr": 1e-4})
    assert (open_checkpoint("a").step, open_checkpoint("b").step) == (4, 9)


def test_a_checkpoints_config_goes_on_with_its_run_unless_it_was_copied_out():
    config = load_config("saved/step-000004/config.yaml", ["run.stop_at_step=5"])
    assert (config.run.dir, config.checkpoint.dir) == ("a", "saved")
    run_ranks(1, rank_train, config)
    config = load_config(shutil.copytree("saved/step-000005", "best") / Path("config.yaml"))
    assert (config.run.dir, config.checkpoint.dir, open_checkpoint("a").step) == ("runs/best", None, 5)


def test_each_stage_has_a_folder_in_it():
    Path("r.yaml").write_text("extends: tiny\nstages: [{name: one, train.steps: 3}, {name: two}]\n")
    Path("stored.yaml").write_text(dump_recipe(load_recipe("r.yaml", ["checkpoint.dir=s3://b/r/"])))
    one, two = load_recipe("stored.yaml").stages.values()
    assert (one.checkpoint.dir, two.checkpoint.dir) == ("s3://b/r/one", "s3://b/r/two")
    assert two.model.init == "s3://b/r/one/step-000003"
    with pytest.raises(Refusal, match="give it outside `stages`"):
        load_recipe("r.yaml", ["stages.two.checkpoint.dir=x"])
