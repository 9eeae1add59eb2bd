"""The CPU tests' promises, on CUDA. Ranks share the GPUs where there are too few."""

import pytest
import torch

from ithaca.models.attention.kernels import CudaFlash, Matmuls
from ithaca.models.ops.compiling import backward_in_this_thread
from tests.engine.runs import column, stored, write_corpus
from tests.gpu.jobs import MODEL, TUNED, run, verified
from tests.models.attention.test_kernels import MASKS, kernel_and_dense
from tests.oracle import assert_matches, loud_weights, make_config, start_trainer, uneven_samples
from tests.ranks import run_ranks

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU")]


@pytest.mark.parametrize("mask", MASKS)
def test_kernels_equal_dense_attention(mask):
    plain = kernel_and_dense(Matmuls(), MASKS[mask], device="cuda")
    torch.testing.assert_close(*plain, atol=1e-5, rtol=1e-5)
    flash = kernel_and_dense(CudaFlash(), MASKS[mask], device="cuda", dtype=torch.bfloat16)
    torch.testing.assert_close(*flash, atol=2**-5, rtol=2**-6)  # a few roundings of bf16, on values near 1


@pytest.mark.parametrize("mode", ["fastest", "lean", "smallest"])
def test_fp32_matches_transformers(mode):
    assert_matches(1, train={"device": "cuda"}, memory={"mode": mode})


@pytest.mark.parametrize("mode", ["fastest", "smallest"])
@pytest.mark.parametrize("axes", ["", "dp", "tp", "sp", "ring", "pp", "tp sp", "sp ring pp"])
def test_the_tuned_path_verifies(tmp_path, axes, mode):
    parallel = {axis: 2 for axis in axes.split() if axis != "dp"}
    model, data = (
        MODEL | {"sliding_window": 24, "layer_types": ["full_attention", "sliding_attention"]},
        {"seq_len": 256},
    )
    sections = {"model": model, "data": data, "parallel": parallel, "train": TUNED, "memory": {"mode": mode}}
    said = verified(tmp_path, 2 ** len(axes.split()), **sections)
    assert Matmuls.name not in said and "OK" in said


@pytest.mark.parametrize("mode", ["fastest", "smallest"])
@pytest.mark.parametrize("axis", ["dp", "tp", "sp", "ring"])
def test_a_long_sample_verifies(tmp_path, axis, mode):
    """Only this size reaches cuDNN, and the collectives of tp that travel in slices."""
    data = {"train": write_corpus(tmp_path / "long", documents=4000), "seq_len": 32768, "document_mask": False}
    sections = {"model": MODEL | {"hidden_size": 2048}, "data": data, "memory": {"mode": mode}}
    train, parallel = TUNED | {"global_batch": 1, "micro_batch": 1}, {} if axis == "dp" else {axis: 2}
    assert "OK" in verified(tmp_path, 2 if parallel else 1, train=train, parallel=parallel, **sections)


@pytest.mark.parametrize("mode", ["fastest", "smallest"])
@pytest.mark.parametrize("ep", [1, 2])
def test_experts_verify(tmp_path, ep, mode):
    """Only this length is sent in two rounds."""
    data = {"train": write_corpus(tmp_path / "long", documents=4000), "seq_len": 4096}
    sections = {"model": MODEL | {"model_type": "mixtral"}, "data": data, "memory": {"mode": mode}}
    assert "OK" in verified(tmp_path, 2, train=TUNED, parallel={"ep": ep}, **sections)


@pytest.mark.parametrize("quantize", ["none", "nf4"])
@pytest.mark.parametrize("parallel", [{}, {"tp": 2, "sp": 2, "sp_overlap": 2}], ids=str)
def test_adapters_verify(tmp_path, parallel, quantize):
    if quantize == "nf4":
        pytest.importorskip("bitsandbytes")
    sections = {"lora": {"rank": 8, "quantize": quantize}, "memory": {"recompute_layers": 1}, "parallel": parallel}
    assert "OK" in verified(tmp_path, 4 if parallel else 1, model=MODEL, train=TUNED, **sections)


def test_validation_and_profiling_change_no_bit(tmp_path):
    settings = {"model": MODEL, "train": TUNED | {"deterministic": True}, "data": {"valid_share": 0.2}}
    run(tmp_path, "plain", eval={"every": 0}, **settings)
    run(tmp_path, "watched", eval={"every": 2}, profile={"steps": [3]}, **settings)
    assert column(tmp_path / "watched", "loss") == column(tmp_path / "plain", "loss")
    validated = [step for step, loss in enumerate(column(tmp_path / "watched", "valid_loss"), 1) if loss]
    assert validated == [2, 4, 6, 8, 9] and any((tmp_path / "watched/profile").iterdir())


def passes_without_synchronising(config):
    trainer = start_trainer(config, loud_weights(config))
    totals = trainer.compute_gradients(trainer.batcher(uneven_samples(config), 0))
    weight, batch = torch.ones((), device="cuda"), trainer.batcher(uneven_samples(config), 0)
    micro_batches = [micro.to(weight.device, weight) for micro in batch.micro_batches]
    torch.cuda.set_sync_debug_mode("error")
    with backward_in_this_thread(), trainer.sharding.step(len(micro_batches)):
        trainer._passes.run(micro_batches, batch.shape)
    torch.cuda.set_sync_debug_mode("default")
    return sum(micro.sums["loss"] for micro in micro_batches).item() / totals.targets, totals.loss


@pytest.mark.parametrize("mode", ["fastest", "smallest"])
def test_the_host_never_waits_inside_a_micro_batch(mode):
    config = make_config(model=MODEL, train=TUNED, memory={"mode": mode})
    ((found, expected),) = run_ranks(1, passes_without_synchronising, config, backend="nccl")
    assert found == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("mode", ["fastest", "smallest"])
def test_a_deterministic_resume_is_bit_equal(tmp_path, mode):
    settings = {"model": MODEL, "train": TUNED | {"deterministic": True}, "memory": {"mode": mode}}
    run(tmp_path, "unbroken", **settings)
    run(tmp_path, "broken", run={"stop_at_step": 4}, **settings)
    run(tmp_path, "broken", **settings)
    assert column(tmp_path / "broken", "loss") == column(tmp_path / "unbroken", "loss")
    torch.testing.assert_close(stored(tmp_path / "broken")[0], stored(tmp_path / "unbroken")[0], atol=0, rtol=0)
