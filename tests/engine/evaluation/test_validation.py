"""Validation gives Transformers' losses, and training's numbers stay what they were."""

import numpy as np
import pytest
import torch
import torch.distributed as dist

from ithaca.engine.data import open_validation
from ithaca.engine.evaluation.validation import Validation
from ithaca.engine.job.job import Job
from ithaca.engine.runtime.sharded_model import ShardedModel
from tests.engine.evaluation.references import losses_by_token, model_of, write_source
from tests.engine.runs import column, rank_train, run_config, stored
from tests.oracle import LOSS_TOLERANCE
from tests.ranks import run_ranks

LAYOUTS = {
    "pp2 dp2": (4, {"parallel": {"pp": 2}}),
    "pp3 interleaved": (3, {"parallel": {"pp": 3, "pp_interleave": 2, "pp_layers": [0, 1, 1, 1, 1, 0]}}),
    "dp2 lean": (2, {"memory": {"mode": "lean"}}),
}


def train_each(configs):
    return [rank_train(config) for config in configs]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_equals_transformers_and_training_stays_bit_equal_through_a_resume(tmp_path, layout):
    ranks, settings = LAYOUTS[layout]
    model = {"tie_word_embeddings": True, "num_hidden_layers": 4 if ranks == 3 else 2}
    settings = settings | {"train": {"steps": 3}, "model": model}
    sources = {str(tmp_path / "a"): [70, 1, 9, 45], str(tmp_path / "b"): [5]}
    documents = [write_source(name, lengths, len(lengths)) for name, lengths in sources.items()]
    validated = settings | {"data": {"valid": list(sources)}, "eval": {"every": 1 if ranks == 2 else 2}}
    plain = run_config(tmp_path, "plain", **settings)
    parts = [run_config(tmp_path, "run", run={"stop_at_step": stop}, **validated) for stop in (1, None)]
    assert "step 3 validation: loss" in run_ranks(ranks, train_each, [plain, *parts])[0][-1]

    for key in ("loss", "grad_norm", "targets"):
        assert column(tmp_path / "run", key) == column(tmp_path / "plain", key)
    torch.testing.assert_close(stored(tmp_path / "run")[0], stored(tmp_path / "plain")[0], atol=0, rtol=0)
    assert column(tmp_path / "run", "restart") == [None, True, None]
    assert [loss is not None for loss in column(tmp_path / "run", "valid_loss")] == [ranks == 2, True, True]
    model = model_of(plain, tmp_path / "run")
    losses = {f"valid_loss/{n}": losses_by_token(model, d, 32)[:, 1] for n, d in zip(sources, documents, strict=True)}
    for key, expected in (losses | {"valid_loss": np.concatenate(list(losses.values()))}).items():
        assert column(tmp_path / "run", key)[-1] == pytest.approx(expected.mean(), abs=LOSS_TOLERANCE, rel=0)


def train_and_stop_while_validating(config):
    score, beats = ShardedModel.score, []

    def score_and_hear_a_signal(model, batch):
        before, scores = len(beats), score(model, batch)
        assert len(beats) > before, "the watchdog hears nothing"
        Job.stop_requested = dist.get_rank() == 1
        return scores

    ShardedModel.score, Job.beat = score_and_hear_a_signal, lambda job: beats.append(1)
    return rank_train(config)


def test_a_signal_to_one_rank_cuts_validation_short_and_the_step_is_saved(tmp_path):
    write_source(tmp_path / "a", [32 * 48 + 1], 0)
    config = run_config(tmp_path, "run", data={"valid": str(tmp_path / "a")}, eval={"every": 2})
    said = run_ranks(2, train_and_stop_while_validating, config)[0]
    assert "stopped after 16 of 48 samples" in said and "Saved and stopped after step 2" in said
    assert column(tmp_path / "run", "valid_loss") == [None, None]


@pytest.mark.parametrize(
    ("steps", "samples", "settings", "due"),
    [
        (35, 4, {}, [5, 10, 15, 20, 25, 30, 35]),
        (250, 100, {}, [100, 200, 250]),  # more often, it would take over a tenth of the time
        (3, 100, {}, [3]),
        (9, 4, {"every": 0}, []),
    ],
)
def test_the_interval_follows_the_run_and_the_cost(tmp_path, steps, samples, settings, due):
    write_source(tmp_path / "a", [32 * samples + 1], 0)
    config = run_config(tmp_path, "run", data={"valid": str(tmp_path / "a")}, train={"steps": steps}, eval=settings)
    assert list(filter(validation_of(config).due, range(1, steps + 1))) == due


def validation_of(config):
    return Validation(config.eval, config.train, open_validation(config), config.data.seq_len)


def test_an_interval_without_data_is_pointed_out(tmp_path):
    validation = validation_of(run_config(tmp_path, "run", eval={"every": 1}))
    assert not validation.due(1) and "eval.every has no effect" in validation.describe()[0]
