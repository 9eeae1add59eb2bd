"""From a config's `stages` to the config of each."""

import json
import shutil
from pathlib import Path

import pytest

from ithaca.engine.config.dump import dump_recipe
from ithaca.engine.config.load import config_from_dict, load_config, load_recipe
from ithaca.engine.training.recipe_folder import stage_under_way, write_recipe
from ithaca.parallel_state.errors import Refusal

RECIPE = """\
extends: tiny
train: {global_batch_tokens: 1K, steps: 4}
optimizer: {schedule: constant}
stages:
  - name: base
  - name: long
    data.seq_len: 512
    data: {skip_samples: [[1, 2]]}
    model: {rope_theta: 5e3}
    parallel: {sp: 2}
    train: {tokens: 5K}
    optimizer: {warmup_steps: 0, lr: 1e-3}
  - {name: cool, optimizer: {schedule: linear}, train.steps: 3}
"""


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("r.yaml").write_text(RECIPE)


def across(key, *overrides, source="r.yaml"):
    section, name = key.split(".")
    return [getattr(getattr(config, section), name) for config in load_recipe(source, overrides).stages.values()]


def pretend_saved(stage, step, batches=()):
    folder = Path(f"runs/r/{stage}/checkpoints/step-{step:06}")
    folder.mkdir(parents=True)
    (folder / "manifest.json").write_text(json.dumps({"config": {"run": {"dir": f"runs/r/{stage}"}}}))
    (folder / "state.json").write_text(json.dumps({"batches": batches}))


def test_changes_accumulate_and_each_stage_starts_from_the_last_step_of_the_one_before():
    assert across("data.seq_len") == [256, 512, 512]
    assert across("train.global_batch") == [4, 2, 2]
    assert across("train.steps") == [4, 5, 3]
    assert across("run.dir") == ["runs/r/base", "runs/r/long", "runs/r/cool"]
    starts = ["random", "runs/r/base/checkpoints/step-000004", "runs/r/long/checkpoints/step-000005"]
    assert across("model.init") == starts
    assert across("model.init_keep") == [[], ["optimizer", "data"], ["optimizer", "data"]]
    assert across("model.override") == [[], ["rope_theta"], []]


def test_what_counts_one_stages_steps_or_samples_is_not_handed_on():
    assert across("data.skip_samples") == [[], [(1, 2)], []]
    assert across("run.stop_at_step", "stages.long.run.stop_at_step=2") == [None, 2, None]
    assert across("model.init_keep", "stages.long.model.init_keep=[]") == [[], [], ["optimizer", "data"]]


def test_a_later_stage_goes_on_at_the_batch_that_a_ramp_has_reached():
    ramp = "stages.base.train.batch_schedule={0: 512, 1000: 2K, 1B: 4K}"
    assert across("train.batch_schedule", ramp)[1:] == [None, None]
    assert across("train.global_batch", ramp)[1:] == [4, 4]


def test_a_stage_whose_batch_was_changed_on_the_way_ends_at_another_step():
    pretend_saved("long", 2, batches=[[2, 2]])
    assert across("model.init")[2] == "runs/r/long/checkpoints/step-000006"


@pytest.mark.parametrize("change", ["lora.rank=2", "optimizer.name=muon"])
def test_an_optimizers_state_that_cannot_go_on_is_left_behind_with_a_note(change):
    assert "optimizer" in across("model.init_keep", "stages.long.model={vocab_size: 300, grow_vocab: mean}")[1]
    recipe = load_recipe("r.yaml", [f"stages.long.{change}"])
    assert [config.model.init_keep for config in recipe.stages.values()] == [[], ["data"], ["optimizer", "data"]]
    assert recipe.notes == ["stage long: its optimizer starts afresh, since that of base does not fit"]


def test_an_inherited_warm_up_after_a_stage_that_ends_at_the_peak_gets_a_warning():
    Path("r.yaml").write_text("extends: tiny\noptimizer: {schedule: constant}\nstages: [{name: a}, {name: b}]")
    assert "warning: stage b warms up again, until its step 20" in load_recipe("r.yaml").notes[0]
    for meant in "stages.b.optimizer.warmup_steps=20", "optimizer.schedule=cosine":
        assert not load_recipe("r.yaml", [meant]).notes


def test_overrides_and_later_files_hold_for_every_stage_unless_they_name_one():
    assert across("optimizer.lr", "optimizer.lr=0.5") == [0.5] * 3
    assert across("optimizer.lr", "stages.base.optimizer.lr=0.5") == [0.5, 1e-3, 1e-3]
    assert across("optimizer.lr", "stages.long.optimizer.lr=0.5") == [3e-3, 0.5, 0.5]
    assert across("optimizer.lr", "stages.long.optimizer.lr=0.5", "optimizer.lr=0.25") == [0.25, 0.5, 0.25]
    Path("mine.yaml").write_text("extends: r.yaml\ntrain: {steps: 7}\nstages: {cool: {train: {steps: 2}}}")
    assert across("train.steps", source="mine.yaml") == [7, 7, 2]
    assert across("train.steps", "train.steps=9", source="mine.yaml") == [9] * 3
    note = "stage long: its train.tokens gives way to mine.yaml, line 2, which holds for every stage"
    assert note in load_recipe("mine.yaml").notes


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stages.cool.optimizer.rl=1", "stage cool: override .*unknown key 'optimizer.rl'"),
        ("stages.cool.data.seq_len=100", "stage cool: .*not a multiple of data.seq_len=100"),
        ("stages.cold.train.steps=1", "no stage 'cold' to change; the stages are base, long, cool"),
        ("stages.cool=3", "stage cool: .*a stage takes keys"),
        ("stages.cool.model.init=x", "model.init cannot be set in this stage"),
        ("stages.base.run.dir=x", "run.dir cannot be set in this stage"),
        ("stages.long.checkpoint.every=0", "stage cool: .* the stage long, whose checkpoint.every=0"),
        ("checkpoint.rollback_to=step-000002", "give stages.NAME.checkpoint.rollback_to="),
        ("model.init_keep=[]", "model.init_keep holds for one stage alone"),
        ("run.stage=[base, cool]", r"several in a row: \[base, long, cool\]"),
        ("run.stage=cold", "must be one of the stages"),
        ("stages=base", "stages takes a list"),
        ("stages=[base]", "stage 1 needs a name"),
        ("stages=[{name: a}, {name: A}]", "two stages are named A"),
        ("stages=[{name: a, extends: tiny}]", "a stage cannot have `extends`"),
        ("stages=[{name: a, train.steps: 1, train: {steps: 2}}]", "train.steps is given twice"),
        *[
            (f"stages=[{{name: {name}}}]", "cannot name a stage")
            for name in ("../a", "a b", "-a", "''", "Slurm", "[a]")
        ],
    ],
)
def test_bad_stages_are_refused(override, message):
    with pytest.raises(Refusal, match=message):
        load_recipe("r.yaml", [override])


def test_a_refusal_names_the_stage_and_the_line_and_no_secret():
    Path("r.yaml").write_text(RECIPE.replace("data.seq_len: 512", "data.seq_len: -1"))
    with pytest.raises(Refusal, match=r"^stage long: r\.yaml, line 7: data\.seq_len"):
        load_recipe("r.yaml")
    with pytest.raises(Refusal) as refusal:
        load_recipe("r.yaml", ["stages=[{name: a, slurm: {nodes: 0, environment: {TOKEN: hunter2}}}]"])
    assert "hunter2" not in str(refusal.value)


def test_what_takes_one_run_needs_the_stages_name():
    with pytest.raises(Refusal, match=r"has the stages base, long, cool.*run\.stage=cool"):
        load_config("r.yaml")
    with pytest.raises(Refusal, match="has the stages a, b"):
        config_from_dict({"extends": "tiny", "stages": [{"name": "a"}, {"name": "b"}]})
    with pytest.raises(Refusal, match="has no stages"):
        load_config("tiny", ["run.stage=long"])
    assert load_config("r.yaml", ["run.stage=long"]).run.dir == "runs/r/long"
    assert load_config("r.yaml", ["stages=[]"]).run.dir == "runs/r"


def test_a_stored_recipe_gives_the_same_stages_and_follows_its_folder():
    recipe = load_recipe("r.yaml", ["stages.long.log.wandb=true", "stages.cool.log.wandb=false"])
    write_recipe(recipe)
    again = load_recipe("runs/r/config.yaml")
    assert dump_recipe(again) == dump_recipe(recipe)
    assert across("model.override", source="runs/r/config.yaml") == [[], ["rope_theta"], []]
    assert across("train.steps", "train.steps=9", source="runs/r/config.yaml") == [9] * 3
    assert load_config("tiny", ["model.init=runs/r"]).model.init == "runs/r/cool"
    pretend_saved("base", 4)
    shutil.copytree("runs/r", "copy")
    assert across("run.dir", source="copy/config.yaml") == ["copy/base", "copy/long", "copy/cool"]


def test_a_start_begins_at_the_first_stage_that_is_not_finished():
    def under_way(*overrides):
        return stage_under_way(load_recipe("r.yaml", overrides))

    pretend_saved("base", 2)
    assert under_way() == "base"
    pretend_saved("base", 4)
    assert under_way() == under_way("run.stop_at_step=3") == "long"
    assert under_way("run.stop_at_step=4") == under_way("stages.base.checkpoint.rollback_to=2") == "base"
    pretend_saved("long", 5)
    shutil.rmtree("runs/r/base")
    assert (under_way(), under_way("run.stage=[base, long]")) == ("cool", "long")
    pretend_saved("cool", 3)
    assert under_way() == "cool"
