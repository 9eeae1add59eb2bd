"""Whole runs: what they record, how they guard the weights, and how they resume."""

import math
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

from benchmarks.kills import survive
from ithaca.engine.config.load import load_config
from ithaca.engine.data import write_indexed
from ithaca.engine.plan.flops import document_flops
from ithaca.engine.runtime.trainer import Trainer
from ithaca.engine.weights.inheritance import inherit
from ithaca.parallel_state import Failure, Refusal
from ithaca.tools.cli import export
from ithaca.tools.samples import samples
from tests.engine.checkpoint.helpers import shard
from tests.engine.runs import column, rank_train, run, run_config, stored, write_corpus
from tests.oracle import LOSS_TOLERANCE, transformers_model
from tests.ranks import run_ranks

FORMAT_1 = Path(__file__).with_name("format_1")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds `unbroken`: 9 steps on one rank, past the end of the first epoch at step 8, with every checkpoint."""
    folder = tmp_path_factory.mktemp("runs")
    run(folder, "unbroken", checkpoint={"every": 1, "keep": 9})
    return folder


def assert_same_curve(folder, name, tolerance=LOSS_TOLERANCE, expected="unbroken"):
    for key in ("step", "tokens", "targets", "lr"):
        assert column(folder / name, key) == column(folder / expected, key)
    assert column(folder / name, "loss") == pytest.approx(column(folder / expected, "loss"), abs=tolerance, rel=0)


def assert_bit_equal(a, b):
    torch.testing.assert_close(stored(a)[0], stored(b)[0], atol=0, rtol=0)


def test_the_folder_and_the_metrics(folder):
    config, metrics = run_config(folder, "unbroken", checkpoint={"every": 1, "keep": 9}), folder / "unbroken"
    assert load_config(metrics / "config.yaml").model_dump() == inherit(config).config.model_dump()
    assert column(metrics, "tokens") == [128 * step for step in range(1, 10)]
    cosine = [0.1 + 0.45 * (1 + math.cos(math.pi * i / 5)) for i in range(1, 6)]
    assert column(metrics, "lr") == pytest.approx([1e-3 * share for share in [0.25, 0.5, 0.75, 1, *cosine]])
    assert min(column(metrics, "peak_memory_bytes")) > 10**7
    for tflops, seconds, rate in zip(*(column(metrics, k) for k in ("tflops", "step_s", "tokens_per_s")), strict=True):
        assert rate * seconds == pytest.approx(128)
        assert 128 * document_flops(config, 1) < tflops * 1e12 * seconds <= 4 * document_flops(config, 32) + 1


def test_saved_at_tp2_dp2_resumed_at_sp2_then_on_one_rank(folder):
    assert "Saved and stopped after step 3" in run(folder, "a", 4, parallel={"tp": 2}, run={"stop_at_step": 3})
    said = run(folder, "a", 2, parallel={"sp": 2}, run={"stop_at_step": 6})
    assert "changed: parallel.tp: 2 -> 1" in said and "resumed from" in said
    assert "Finished 9 steps" in run(folder, "a")
    assert_same_curve(folder, "a")
    assert "Nothing to do" in run(folder, "a")


def test_every_axis_and_saving_resumes_from_every_other(folder):
    tied = {"model": {"tie_word_embeddings": True}}
    run(folder, "tied", **tied)
    for ranks, parallel, mode, stop in [
        (2, {}, "lean", 2),
        (4, {"pp": 2, "ring": 2}, "smallest", 4),
        (4, {}, "fastest", 5),
        (4, {"tp": 2, "sp": 2}, "smallest", 8),  # the end of an epoch
        (6, {"replicas": 2}, "fastest", 9),
    ]:
        run(folder, "b", ranks, parallel=parallel, memory={"mode": mode}, run={"stop_at_step": stop}, **tied)
    assert_same_curve(folder, "b", expected="tied")


@pytest.mark.parametrize("train", [{}, {"dtype": "bf16", "deterministic": True}], ids=["fp32", "bf16"])
def test_on_the_same_layout_a_resume_is_bit_equal(tmp_path, train):
    settings = {
        "parallel": {"tp": 2},
        "train": train | {"steps": 6},
        "optimizer": {"spike_factor": 9, "spike_window": 3},
    }
    run(tmp_path, "unbroken", 4, **settings)
    for stop in (2, 4, None):
        run(tmp_path, "broken", 4, run={"stop_at_step": stop}, **settings)
    assert_same_curve(tmp_path, "broken", tolerance=0)
    assert_bit_equal(tmp_path / "broken", tmp_path / "unbroken")
    assert stored(tmp_path / "broken")[1] == stored(tmp_path / "unbroken")[1]


def test_the_schedule_is_the_formulas_after_every_resume(tmp_path):
    for stop in (2, 4, 15, None):
        run(tmp_path, "run", train={"steps": 20, "global_batch": 1}, run={"stop_at_step": stop})
    shares = [t / 4 if t <= 4 else 0.55 + 0.45 * math.cos(math.pi * (t - 4) / 16) for t in range(1, 21)]
    assert column(tmp_path / "run", "lr") == pytest.approx([1e-3 * share for share in shares])


def test_a_damaged_checkpoint_is_passed_over(folder):
    shutil.copytree(folder / "unbroken", folder / "c")
    shard(folder / "c/checkpoints/step-000009").unlink()
    assert "step-000009/shard-00000" in run(folder, "c")
    assert_same_curve(folder, "c", tolerance=0)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        (
            {"model": {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}},
            "num_attention_heads is 4, but",
        ),
        ({"model": {"model_type": "llama"}}, "model.model_type is llama, but .* was trained with qwen3"),
        ({"data": {"seq_len": 64}}, "data.seq_len"),
        ({"train": {"seed": 1}}, "train.seed"),
    ],
)
def test_a_change_that_cannot_work_is_refused_and_harms_nothing(folder, sections, message):
    before = [(folder / "unbroken" / name).read_bytes() for name in ("config.yaml", "metrics.jsonl")]
    with pytest.raises(Refusal, match=message):
        run(folder, "unbroken", **sections)
    assert before == [(folder / "unbroken" / name).read_bytes() for name in ("config.yaml", "metrics.jsonl")]


def test_a_cooldown_branches_off_with_the_optimizer_and_the_data(tmp_path):
    run(tmp_path, "whole", optimizer={"schedule": "wsd", "decay_share": 1 / 3})
    run(tmp_path, "trunk", optimizer={"schedule": "constant"}, checkpoint={"milestones": [6]})
    stage = {"optimizer": {"schedule": "linear", "warmup_steps": 0}, "train": {"steps": 3}}
    model = {"init": str(tmp_path / "trunk/checkpoints/step-000006"), "init_keep": ["optimizer", "data"]}
    said = run(tmp_path, "cooldown", model=model, run={"stop_at_step": 1}, **stage)
    assert "keeping its weights and optimizer and data" in said
    run(tmp_path, "cooldown", model=model, **stage)  # from its own checkpoint now
    assert column(tmp_path / "cooldown", "loss") == column(tmp_path / "whole", "loss")[6:]
    assert_bit_equal(tmp_path / "cooldown", tmp_path / "whole")


def test_a_longer_stage_with_scaled_rope_exports_what_it_trained(tmp_path):
    import transformers

    from ithaca.engine.data import open_samples

    plain = {"shuffle": False, "document_mask": False}
    run(tmp_path, "short", 2, parallel={"tp": 2}, data=plain, train={"steps": 2}, model={"tie_word_embeddings": True})
    yarn = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 32}
    model = {"init": str(tmp_path / "short"), "init_keep": ["data"], "rope_scaling": yarn, "tie_word_embeddings": True}
    stage = {"model": model, "data": plain | {"seq_len": 128}, "parallel": {"ring": 2}, "optimizer": {"lr": 0}}
    run(tmp_path, "long", 2, train={"steps": 1, "global_batch": 1}, **stage)
    assert stored(tmp_path / "long")[1]["data"]["sources"][0]["tokens"] == 256 + 128
    weights = [
        {k: v for k, v in stored(tmp_path / n)[0].items() if k.startswith("weights/")} for n in ("short", "long")
    ]
    torch.testing.assert_close(*weights, atol=0, rtol=0)

    export(tmp_path / "long", tmp_path / "hf", "hf", None)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    row = torch.from_numpy(open_samples(run_config(tmp_path, "x", data=plain | {"seq_len": 128}))[2].tokens)
    loss = torch.nn.functional.cross_entropy(exported(row[None, :-1]).logits[0], row[1:]).item()
    assert column(tmp_path / "long", "loss") == pytest.approx([loss], abs=LOSS_TOLERANCE)
    assert exported.lm_head.weight is exported.model.embed_tokens.weight
    assert type(exported) is type(transformers_model(run_config(tmp_path, "x").model))


def test_a_stage_starts_from_a_megatron_checkpoint(folder):
    export(folder / "unbroken", folder / "megatron", "megatron", None)
    new_data = {"train": write_corpus(folder / "other", seed=1)}
    for name, init in [("from-run", "unbroken"), ("from-megatron", "megatron")]:
        run(folder, name, 2, model={"init": str(folder / init)}, parallel={"tp": 2}, train={"steps": 2}, data=new_data)
    assert_bit_equal(folder / "from-run", folder / "from-megatron")


def test_an_exported_model_is_pointed_to_model_hf(folder):
    export(folder / "unbroken", folder / "exported", "hf", None)
    with pytest.raises(Refusal, match=r"model\.hf=.*exported model\.init=pretrained"):
        run(folder, "from-export", model={"init": str(folder / "exported")})


def test_after_a_spike_roll_back_once_and_skip_the_samples(folder, capsys):
    shutil.copytree(folder / "unbroken", folder / "d")
    config = [str(folder / "d/config.yaml"), [f"run.dir={folder / 'd'}"]]
    samples(*config, step=5)
    step_5 = capsys.readouterr().out
    assert "corpus.bin: document" in step_5 and "data.skip_samples=[[16,20]]" in step_5
    with pytest.raises(Refusal, match="is empty"):
        run(folder, "d", checkpoint={"rollback_to": "step-000004"}, data={"skip_samples": [[16, 16]]})
    assert sorted(os.listdir(folder / "d/checkpoints")) == sorted(os.listdir(folder / "unbroken/checkpoints"))
    remedy = {"checkpoint": {"rollback_to": "step-000004"}, "data": {"skip_samples": [[16, 20]]}}
    assert "Rolled back to step-000004" in run(folder, "d", run={"stop_at_step": 6}, **remedy)
    assert "step-000006" in run(folder, "d", **remedy)  # requeued
    targets = column(folder / "unbroken", "targets")
    assert column(folder / "d", "targets")[:8] == targets[:4] + targets[5:] != targets[:8]
    samples(*config, step=5)
    again = capsys.readouterr().out
    assert again.startswith("sample 20\n") and "data.skip_samples=[[16,20],[20,24]]" in again


def train_with_bad_gradients(config, bad_steps):
    """One element of one rank's shard goes wrong."""
    real, steps = Trainer.__init__, iter(range(1, 100))

    def planting(self, *args):
        real(self, *args)
        complete = self.gradients.complete

        def plant():
            complete()
            if (value := bad_steps.get(next(steps))) and dist.get_rank() == 1:
                self.gradients.shards()["lm_head.weight"][0, 0] = value

        self.gradients.complete = plant

    Trainer.__init__ = planting
    return rank_train(config)


def test_bad_gradients_never_reach_the_weights(tmp_path):
    guard = {"spike_factor": 5, "spike_window": 2, "max_skipped_steps": 3}
    config = run_config(tmp_path, "e", checkpoint={"every": 1, "keep": 9}, optimizer=guard)
    said = run_ranks(2, train_with_bad_gradients, config, {2: math.nan, 5: math.inf, 6: 1000.0})[0]
    assert "step 2 skipped: it is not finite" in said and "step 6 skipped: its gradient norm 1000 is over 5" in said
    assert [step for step, skipped in enumerate(column(tmp_path / "e", "skipped"), 1) if skipped] == [2, 5, 6]
    for before, after in [(1, 2), (4, 6)]:
        assert_bit_equal(*(tmp_path / f"e/checkpoints/step-{step:06}" for step in (before, after)))
    assert stored(tmp_path / "e")[1]["updates"] == 6

    with pytest.raises(Failure, match="3 steps in a row were skipped, up to step 4"):
        run_ranks(
            2, train_with_bad_gradients, run_config(tmp_path, "f", optimizer=guard), dict.fromkeys([2, 3, 4], math.nan)
        )


def test_running_out_of_memory_is_explained(tmp_path):
    with pytest.raises(Refusal, match=r"(?s)rank 0 ran out of memory.*To need less"):
        run(tmp_path, "run", model={"vocab_size": 2**24, "hidden_size": 2**22})


def test_saving_by_the_clock(tmp_path):
    run(tmp_path, "g", 2, checkpoint={"every_minutes": 1e-9, "keep": 2}, train={"steps": 3})
    assert sorted(path.name for path in tmp_path.glob("g/checkpoints/step-*")) == ["step-000002", "step-000003"]


def test_the_batch_may_grow_at_a_resume(folder, capsys):
    run(folder, "h", run={"stop_at_step": 2})
    run(folder, "h", train={"global_batch": 8, "steps": 4})
    targets = column(folder / "unbroken", "targets")
    assert column(folder / "h", "targets") == [*targets[:2], sum(targets[2:4]), sum(targets[4:6])]
    assert column(folder / "h", "tokens") == [128, 256, 512, 768]
    samples(str(folder / "h"), [], step=2)
    assert "[[4,8]]" in capsys.readouterr().out


def test_padding_does_not_count_as_work(tmp_path):
    write_indexed(tmp_path / "halves", [np.arange(18)] * 8, np.uint16)
    settings = {"data": {"train": str(tmp_path / "halves"), "pack": True}, "train": {"steps": 1}}
    run(tmp_path, "run", 2, parallel={"sp": 2}, **settings)
    done = 1e12 * column(tmp_path / "run", "tflops")[0] * column(tmp_path / "run", "step_s")[0] * 2
    assert done == pytest.approx(4 * document_flops(run_config(tmp_path, "run"), 17))


@pytest.mark.slow
def test_kills_at_random_moments_lose_nothing(tmp_path):
    assert survive(tmp_path, kills=6, seed=1).total() == 6


def test_a_run_stored_in_format_1_resumes(tmp_path, monkeypatch):
    """`format_1` was saved at tp2 after step 4 of 8. It must never be made again: later releases have to open it."""
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    run_ranks(
        2, rank_train, load_config("run/config.yaml", ["parallel.tp=1", "parallel.sp=2", "run.stop_at_step=null"])
    )
    assert len(column("run", "step")) == 8
    assert_same_curve(tmp_path, "run")
