"""A batch that changes, by `train.batch_schedule` or at a resume: the rate follows tokens, and no sample moves."""

import math
from itertools import accumulate

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ithaca.engine.config.dump import dump_config
from ithaca.engine.config.load import config_from_dict, load_config
from ithaca.engine.config.optimizer import OptimizerConfig
from ithaca.engine.config.timetable import Timetable, planned_steps
from ithaca.engine.config.train import TrainConfig
from ithaca.engine.config.yaml_reader import read_yaml
from ithaca.engine.plan.estimate import Cluster, plan_for
from ithaca.engine.plan.fit import BatchShape
from ithaca.engine.plan.hardware import load_hardware
from ithaca.engine.plan.warnings import padding_warning
from ithaca.engine.training.resume import SavedState
from ithaca.parallel_state import Refusal
from ithaca.parallel_state.layout import Layout
from ithaca.tools.samples import samples
from tests.engine.runs import column, rank_train, run, run_config, stored
from tests.oracle import LOSS_TOLERANCE
from tests.ranks import run_ranks

# Three steps of four samples, and then three of eight.
RAMP = {
    "train": {"global_batch": None, "steps": None, "batch_schedule": {0: 128, 384: 256}, "tokens": 1152},
    "optimizer": {"warmup_steps": None, "warmup_tokens": 200},
}
TOKENS = [128, 256, 384, 640, 896, 1152]


def cosine(done, warmup, total):
    if done <= warmup:
        return done / warmup
    return 0.1 + 0.45 * (1 + math.cos(math.pi * (min(done, total) - warmup) / (total - warmup)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ramps")
    assert "4 × 32 tokens a step (8 from step 4), 6 steps, 1,152 tokens" in run(folder, "ramp", **RAMP)
    return folder


def test_the_rate_is_the_formula_in_tokens_and_the_samples_are_those_of_one_batch_size(folder):
    assert column(folder / "ramp", "tokens") == TOKENS
    assert column(folder / "ramp", "lr") == pytest.approx([1e-3 * cosine(done, 200, 1152) for done in TOKENS])
    run(folder, "plain")
    plain = column(folder / "plain", "targets")
    assert column(folder / "ramp", "targets") == [*plain[:3], *(sum(plain[i : i + 2]) for i in (3, 5, 7))]


def test_resumed_on_both_sides_of_the_change_it_is_the_unbroken_run(folder, capsys):
    for stop in 2, 3, 4, None:
        assert "warning" not in run(folder, "stopped", **RAMP, run={"stop_at_step": stop})
        if stop == 2:
            samples(str(folder / "stopped"), [], step=5)
            assert "[[20,28]]" in capsys.readouterr().out
    for key in "tokens", "lr", "loss":
        assert column(folder / "stopped", key) == column(folder / "ramp", key)
    torch.testing.assert_close(stored(folder / "stopped")[0], stored(folder / "ramp")[0], atol=0, rtol=0)


@pytest.mark.parametrize("parallel", [{"pp": 2}, {"sp": 2}])
def test_a_layout_goes_through_the_change(folder, parallel):
    run(folder, name := next(iter(parallel)), 4, **RAMP, parallel=parallel)
    assert column(folder / name, "loss") == pytest.approx(column(folder / "ramp", "loss"), abs=LOSS_TOLERANCE, rel=0)


def test_a_batch_changed_by_hand_keeps_the_budget_and_the_curve(folder):
    def with_batch(batch):
        return RAMP | {"train": {"steps": None, "tokens": 1152, "global_batch": batch}}

    run(folder, "by_hand", **with_batch(4), run={"stop_at_step": 3})
    assert "warning" not in run(folder, "by_hand", **with_batch(8), run={"stop_at_step": 5})
    assert "Finished 6 steps" in run(folder, "by_hand", **with_batch(8))
    assert column(folder / "by_hand", "tokens") == TOKENS
    assert column(folder / "by_hand", "lr")[3:] == column(folder / "ramp", "lr")[3:]


def test_with_a_budget_in_steps_the_jump_comes_with_the_budget_that_avoids_it(tmp_path):
    run(tmp_path, "run", run={"stop_at_step": 6})
    said = run(tmp_path, "run", train={"global_batch": 1}, run={"stop_at_step": 7})
    assert "jumps" in said and "give train.tokens=1152." in said


def rank_train_as_format_1(config):
    """Its checkpoints do not say which batches the run has had."""
    save = SavedState.model_dump
    SavedState.model_dump = lambda state: {key: value for key, value in save(state).items() if key != "batches"}
    rank_train(config)


def test_an_earlier_run_whose_batch_has_changed_stays_on_its_curve(tmp_path):
    for batch, stop in (4, 2), (16, 5):
        config = run_config(tmp_path, "run", train={"global_batch": batch}, run={"stop_at_step": stop})
        run_ranks(1, rank_train_as_format_1, config)
    for stop in 7, None:
        assert "warning" not in run(tmp_path, "run", train={"global_batch": 16}, run={"stop_at_step": stop})
    assert column(tmp_path / "run", "lr")[5:] == pytest.approx([1e-3 * cosine(step, 4, 9) for step in range(6, 10)])


def test_the_page_and_compare_find_the_last_step_of_a_budget_in_tokens(folder):
    values = read_yaml((folder / "ramp/config.yaml").read_text(), "config.yaml")
    assert "steps" not in values["train"]
    assert [planned_steps(values, *so_far) for so_far in [(0, 0), (4, 640), (4, 384)]] == [6, 6, 7]


@settings(max_examples=60)
@given(
    ramp=st.dictionaries(st.integers(1, 400), st.integers(1, 9), max_size=4),
    first=st.integers(1, 9),
    budget=st.integers(1, 500),
    warmup=st.integers(0, 100),
    data=st.data(),
)
def test_the_timetable_is_that_of_stepping_through(ramp, first, budget, warmup, data):
    ramp = {start: 3 * batch for start, batch in ({0: first} | ramp).items()}
    train, optimizer = TrainConfig(batch_schedule=ramp, tokens=budget), OptimizerConfig(lr=1, warmup_tokens=warmup)
    batches = []
    while sum(batches) < budget:
        batches.append(ramp[max(start for start in ramp if start <= sum(batches))])
    whole, steps = Timetable(train, optimizer, 3), range(1, len(batches) + 1)
    if len(set(batches)) == 1:  # It keeps the rates that it has in steps, to the bit.
        rates = [optimizer.rate(step, len(batches), -(-warmup // batches[0])) for step in steps]
    else:
        rates = pytest.approx([cosine(min(done, budget), warmup, budget) for done in accumulate(batches)])
    for timetable in whole, Timetable(train, optimizer, 3, whole.marks_until(data.draw(st.sampled_from(steps)))):
        assert timetable.steps == len(batches) and timetable.steps_left(1) == sum(batches[1:]) / batches[0]
        assert [3 * len(timetable.samples_of(step)) for step in steps] == batches
        assert [3 * batch for span, batch in timetable.phases for _ in span] == batches
        assert [timetable.rate(step) for step in steps] == rates


def test_a_ramp_as_people_write_it(tmp_path):
    config = load_config("llama3.1-8b-8k", ["train.batch_schedule={1e11: 4M, 0: 1M}", "train.tokens=1T"])
    assert config.train.batch_schedule == {0: 2**20, 10**11: 2**22}
    assert (config.train.global_batch, config.train.steps) == (512, 95368 + 214577)
    (file := tmp_path / "dumped.yaml").write_text(dump_config(config))
    assert load_config(file).model_dump() == config.model_dump()
    assert load_config(file, ["train.batch_schedule={0: 2M}"]).train.batch_schedule == {0: 2**21}
    assert load_config(file, ["train.global_batch=64"]).train.batch_schedule is None


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ({"batch_schedule": {"1B": "4M"}}, "needs the first batch too"),
        ({"batch_schedule": {}}, "needs the first batch too"),
        ({"batch_schedule": {0: "1M", "1B": "2M", "1000M": "4M"}}, "begin at the same number"),
        ({"batch_schedule": {0: 100}}, "not a multiple of data.seq_len"),
        ({"batch_schedule": {0: "1M", "soon": "2M"}}, "soon"),
        ({"batch_schedule": [1, 2]}, "must be `key: value` pairs"),
        ({"batch_schedule": {0: "1M"}, "global_batch": 8}, "set the same thing"),
    ],
)
def test_a_bad_ramp_is_refused(train, message):
    with pytest.raises(Refusal, match=message):
        config_from_dict({"extends": "tiny", "train": train})


def test_the_plan_holds_for_every_batch_of_a_ramp():
    config = load_config(
        "llama3.1-8b", ["data.seq_len=1K", "train.micro_batch=4", "train.batch_schedule={0: 4K, 1M: 5K}"]
    )
    assert [BatchShape.of(config, Layout(), batch).rows for batch in (4, 5)] == [2, 3]
    assert "in steps 1 to 245 is padding" in padding_warning(config, Layout(dp=5))
    plan = plan_for(config, Cluster(load_hardware("h100"), 1, 1))
    assert 0.8 * 245 + 755 <= plan.run_s / plan.step_s < 1000
