"""The acceptance test's own checks, on CPU ranks. They are not compiled here; `make gpu ARGS="--device cpu"` is."""

import json

import pytest
import safetensors.torch

from benchmarks.acceptance import main_job
from benchmarks.acceptance.context import Context, Status, Stop
from benchmarks.acceptance.correctness import LAST_STEP, SAVED_STEP, compare_runs
from tests.benchmarks.test_acceptance_runner import FOUR_CORES
from tests.engine.runs import run

QUICK = "train.compile=false train.dtype=fp32 data.seq_len=128 train.steps=20 eval.samples=40 model.head_dim=16"


@pytest.mark.slow
def test_the_main_job_exports_what_it_trained(tmp_path):
    job, export = (Context(name, FOUR_CORES, tmp_path, tmp_path) for name in ("main-job", "export-loss"))
    with pytest.raises(Stop, match="did not pass"):
        main_job.loss_in_transformers(export)
    main_job.train_and_export(job, *QUICK.split())
    job.result.status = Status.PASSED
    job.save()
    main_job.loss_in_transformers(export)

    weights = safetensors.torch.load_file(path := tmp_path / "export/model.safetensors")
    weights["model.norm.weight"] = weights["model.norm.weight"] * 1.01
    safetensors.torch.save_file({name: x.clone() for name, x in weights.items()}, path, {"format": "pt"})
    with pytest.raises(Stop, match="not the model that was trained"):
        main_job.loss_in_transformers(export)


def test_a_resume_must_be_one_and_repeat_every_bit(tmp_path):
    context, train = Context("resume", FOUR_CORES, tmp_path, tmp_path), {"steps": LAST_STEP}
    unbroken, resumed, other = (tmp_path / name for name in ("unbroken", "resumed", "other"))
    run(tmp_path, "unbroken", train=train)
    run(tmp_path, "resumed", train=train, run={"stop_at_step": SAVED_STEP})
    run(tmp_path, "resumed", train=train)
    compare_runs(context, unbroken, resumed)
    with pytest.raises(Stop, match=r"restarted at steps \[\]"):
        compare_runs(context, unbroken, unbroken)

    run(tmp_path, "other", train=train | {"seed": 1})
    rows = [json.loads(line) for line in (resumed / "metrics.jsonl").read_text().splitlines()]
    (other / "metrics.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(Stop, match="tensors differ"):
        compare_runs(context, unbroken, other)
    rows[-1]["grad_norm"] *= 1 + 1e-15
    (resumed / "metrics.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(Stop, match="gradient norms differ"):
        compare_runs(context, unbroken, resumed)
