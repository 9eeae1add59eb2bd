"""A run's milestones are scored in its job or afterwards, into its own metrics."""

import contextlib
import io
import json
import shutil
from pathlib import Path

import pytest
import torch

from ithaca.engine.checkpoint.lock import RunLock
from ithaca.engine.evaluation.evaluate import evaluate_milestones
from ithaca.engine.evaluation.passkey import Prompts
from ithaca.engine.evaluation.suite import Suite
from ithaca.engine.job.job import Job
from ithaca.engine.watch.scores import read_scores, take_unlogged, write_scores
from ithaca.parallel_state import Failure, Refusal
from ithaca.tools.compare import compare
from ithaca.tools.evaluate import check_for_milestones
from ithaca.tools.weights import resolved
from tests.engine.evaluation.harness_tasks import offline_variables, write_tasks
from tests.engine.runs import column, rank_train, run, run_config, stored, write_corpus
from tests.oracle import LOSS_TOLERANCE
from tests.ranks import run_ranks
from tests.slow_writer import slow_down

NO_SAVING = {"every": 0, "milestone_every": None, "keep": 3}


def sections(folder, scoring="in_job", **changes):
    """Steps 2 and 4 are milestones, and 5 is the last. Every step is validated, which gives the scores' reference."""
    usual = {
        "data": {"valid": write_corpus(folder / "valid", 6, seed=1)},
        "train": {"steps": 5},
        "checkpoint": {"milestone_every": 2, "keep": 1},
        "eval": {"tasks": "loss", "milestones": scoring, "every": 1, "samples": "all"},
    }
    return {key: usual.get(key, {}) | changes.get(key, {}) for key in usual | changes}


def assert_scored(run_dir, steps):
    losses = column(run_dir, "valid_loss")
    expected = [(step, pytest.approx(losses[step - 1], abs=LOSS_TOLERANCE, rel=0)) for step in steps]
    assert [(row["step"], row["eval/loss/loss"]) for row in read_scores(run_dir)] == expected


def in_tensorboard(run_dir, tag="eval/loss/loss"):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run_dir / "tensorboard")).Reload()
    return [(each.step, each.value) for each in events.Scalars(tag)] if tag in events.Tags()["scalars"] else []


def as_charted(run_dir):
    return [(row["step"], pytest.approx(row["eval/loss/loss"])) for row in read_scores(run_dir)]


def rank_score(config):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        evaluate_milestones(config, Job())
    return output.getvalue()


@pytest.mark.slow
def test_benchmarks_in_the_job_leave_training_as_it_was_and_equal_those_of_the_checkpoints(tmp_path, monkeypatch):
    for name, value in offline_variables(tmp_path).items():
        monkeypatch.setenv(name, value)
    write_tasks(tmp_path / "tasks")
    experts = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    keys = {
        "model": experts | {"vocab_size": 257},
        "moe": {"bias_rate": 0, "aux_scope": "step", "aux_loss": 0.1},
        "data": {"tokenizer": "bytes", "seq_len": 48},
        "parallel": {"ep": 2},
        "eval": {"tasks": "all_kinds", "task_dir": str(tmp_path / "tasks"), "fewshot": 1, "every": 0},
    }
    run(tmp_path, "scored", 2, **sections(tmp_path, **keys))
    run(tmp_path, "plain", 2, **sections(tmp_path, None, **keys))
    for key in ("loss", "grad_norm", "experts/load"):
        assert column(tmp_path / "scored", key) == column(tmp_path / "plain", key) != [None] * 5
    (ours, our_state), (theirs, their_state) = stored(tmp_path / "scored"), stored(tmp_path / "plain")
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs) and our_state == their_state

    run_ranks(1, rank_score, resolved(str(tmp_path / "plain"), [], 1))
    in_job, later = read_scores(tmp_path / "scored"), read_scores(tmp_path / "plain")
    assert [row["step"] for row in in_job] == [2, 4, 5] and {"eval/write/exact_match", "eval/choice/acc"} < {*later[0]}
    assert in_job == [pytest.approx(row, rel=1e-4) for row in later]  # The perplexities are exponentials of sums.


def train_with_a_fault_in_scoring(config, fault):
    measure, calls = Suite.measure, []

    def disturbed(suite, model, job, results, record):
        calls.append(None)
        if len(calls) == 1 and fault == "failure":
            raise Failure("the task broke")
        if fault == "memory":
            assert Path(config.run.dir, "checkpoints/step-000002/manifest.json").exists()
            raise torch.OutOfMemoryError("CUDA out of memory")
        if len(calls) == 1 and job.rank == 1:
            job.request_stop()
        measure(suite, model, job, results, record)

    Suite.measure = disturbed
    if fault == "memory":
        slow_down(1)
    return rank_train(config)


def test_a_stop_in_scoring_is_made_up_on_resume_and_a_rollback_drops_later_scores(tmp_path):
    run_dir, keys = tmp_path / "run", {"log": {"tensorboard": True}}
    config = run_config(tmp_path, "run", **sections(tmp_path, **keys))
    said = run_ranks(2, train_with_a_fault_in_scoring, config, "stop")[0]
    assert "step 2 is not scored" in said and "Saved and stopped after step 2" in said and not read_scores(run_dir)
    run(tmp_path, "run", **sections(tmp_path, **keys))
    assert_scored(run_dir, [2, 4, 5])
    assert in_tensorboard(run_dir) == as_charted(run_dir)

    before = read_scores(run_dir)
    keys |= {"checkpoint": {"rollback_to": "step-000002"}, "optimizer": {"lr": 1e-2}, "run": {"stop_at_step": 4}}
    run(tmp_path, "run", **sections(tmp_path, **keys))
    assert_scored(run_dir, [2, 4])
    assert read_scores(run_dir)[0] == before[0] and read_scores(run_dir)[1] != before[1]
    assert in_tensorboard(run_dir) == as_charted(run_dir)


@pytest.mark.slow
def test_training_goes_on_after_a_task_fails_and_the_milestone_is_scored_later(tmp_path, capsys):
    run_dir, config = tmp_path / "run", run_config(tmp_path, "run", **sections(tmp_path, log={"tensorboard": True}))
    assert (
        "step 2 is not scored in full: the task broke"
        in run_ranks(1, train_with_a_fault_in_scoring, config, "failure")[0]
    )
    assert_scored(run_dir, [4, 5])
    metrics, lock = (run_dir / "metrics.jsonl").read_bytes(), RunLock(run_dir)
    said = run_ranks(1, rank_score, resolved(str(run_dir), [], 1))[0]
    lock.release()
    assert said.count("The results are in") == 1 and len(in_tensorboard(run_dir)) == 2
    assert_scored(run_dir, [2, 4, 5])
    assert "has scores for every milestone" in run_ranks(1, rank_score, resolved(str(run_dir), [], 1))[0]
    assert sorted(in_tensorboard(run_dir)) == as_charted(run_dir) and len(in_tensorboard(run_dir, "train/loss")) == 5
    assert (run_dir / "metrics.jsonl").read_bytes() == metrics

    shutil.copytree(run_dir, tmp_path / "behind")
    (tmp_path / "behind/scores/step-000005.json").unlink()
    compare([run_dir, tmp_path / "behind"])
    _, earlier, last = (f"{row['eval/loss/loss']:.4f}" for row in read_scores(run_dir))
    assert f"eval/loss/loss {last} {earlier} at step 4" in " ".join(capsys.readouterr().out.split())


@pytest.mark.slow
def test_scoring_that_kills_the_job_neither_loses_its_save_nor_holds_up_the_run(tmp_path):
    with pytest.raises(Refusal, match="ran out of memory"):
        run_ranks(1, train_with_a_fault_in_scoring, run_config(tmp_path, "run", **sections(tmp_path)), "memory")
    assert "the last job died while it scored that step" in run(tmp_path, "run", **sections(tmp_path))
    assert_scored(tmp_path / "run", [4, 5])


def score_without_a_passkey(config):
    def fail(prompts, scorer):
        raise Failure("no passkey today")

    Prompts.measure = fail
    return rank_score(config)


@pytest.mark.slow
def test_neither_a_bad_milestone_nor_a_bad_task_holds_up_the_others_and_no_score_is_overwritten(tmp_path):
    run_dir, keys = tmp_path / "run", {"model": {"vocab_size": 257}, "data": {"tokenizer": "bytes"}}
    run(tmp_path, "run", **sections(tmp_path, None, **keys))
    shard = max((run_dir / "checkpoints/step-000002").iterdir(), key=lambda path: path.is_file() * path.stat().st_size)
    shard.write_bytes(shard.read_bytes()[:-9])
    both = ["eval.tasks=[loss,passkey]", "eval.passkey_lengths=[200]"]
    with pytest.raises(Failure, match="the scoring of step 2, 4, 5 failed"):
        run_ranks(2, score_without_a_passkey, resolved(str(run_dir), both, 2))
    assert_scored(run_dir, [4, 5])
    shutil.rmtree(shard.parent)
    before = (run_dir / "scores/step-000004.json").read_text()
    assert "with other settings" in run_ranks(1, rank_score, resolved(str(run_dir), ["eval.samples=1"], 1))[0]
    assert (run_dir / "scores/dropped/step-000004.json").read_text() == before


def score_while_the_run_rolls_back(config):
    measure, checkpoints = Suite.measure, Path(config.run.dir, "checkpoints")

    def then_roll_back(suite, model, job, results, record):
        if results._data["step"] == 4:
            for name in ("step-000004", "step-000005"):
                shutil.rmtree(checkpoints / name)
        measure(suite, model, job, results, record)

    Suite.measure = then_roll_back
    return rank_score(config)


def test_a_job_beside_the_run_records_nothing_of_weights_that_were_rolled_back(tmp_path):
    assert "no effect outside `ithaca submit`" in run(tmp_path, "run", **sections(tmp_path, "chained"))
    said = run_ranks(1, score_while_the_run_rolls_back, resolved(str(tmp_path / "run"), [], 1))[0]
    assert "rolled back past step 4" in said
    assert_scored(tmp_path / "run", [2])
    for keys in (["eval.tasks=[]"], ["model.init=random"], [f"eval.weights={tmp_path}/run/checkpoints/step-000002"]):
        with pytest.raises(Refusal, match="--milestones"):
            check_for_milestones(resolved(str(tmp_path / "run"), keys, 1))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"eval": {"tasks": []}}, "eval.tasks is empty"),
        (
            {"eval": {"milestones": "chained"}, "checkpoint": {"every": 0, "milestone_every": None, "keep": 3}},
            "saves none",
        ),
        ({"eval": {"tasks": "hellaswag"}}, "hellaswag needs a tokenizer"),
    ],
)
def test_what_cannot_be_scored_is_refused_before_the_first_step(tmp_path, keys, message):
    with pytest.raises(Refusal, match=message):
        run(tmp_path, "run", **sections(tmp_path, **keys))
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_scores_of_other_tasks_stay_and_each_is_logged_once(tmp_path):
    write_scores(tmp_path, 7, {"eval/a/acc": 0.5, "eval/a/perplexity": float("inf")}, {"a": {}})
    assert take_unlogged(tmp_path) == [{"step": 7, "eval/a/acc": 0.5}] and not take_unlogged(tmp_path)
    write_scores(tmp_path, 7, {"eval/b/acc": 0.0}, {"b": {}})
    (tmp_path / "scores/step-000003.json").write_text("{torn")
    (tmp_path / "scores/step-000004.json").write_text(json.dumps({"step": 4, "eval/a/acc": "text"}))
    assert take_unlogged(tmp_path) == [{"step": 7, "eval/b/acc": 0.0}]
    assert read_scores(tmp_path) == [{"step": 7, "eval/a/acc": 0.5, "eval/b/acc": 0.0}]
