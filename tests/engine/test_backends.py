"""The choice of libraries at start-up, and FP8 through the whole engine."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from ithaca.engine.data import open_samples
from ithaca.engine.runtime import backends
from ithaca.engine.runtime.backends import choose_backends
from ithaca.engine.runtime.setup import compiler_problem
from ithaca.models.attention.kernels import CpuFlash
from ithaca.models.ops import fp8
from ithaca.models.ops.linears import Linear, Ops
from ithaca.models.self_test import normal_numbers
from ithaca.parallel_state.errors import Refusal
from ithaca.parallel_state.layout import Layout
from ithaca.parallel_state.manager import ProcessGroupManager
from tests.engine.runs import column, rank_train, run_config, stored
from tests.oracle import (
    LOSS_TOLERANCE,
    MODEL,
    joined_steps,
    loud_weights,
    make_config,
    rank_steps,
    reference,
    relative_error,
    uneven_samples,
    worst_errors,
)
from tests.ranks import run_ranks

CPU = torch.device("cpu")
FP8 = {"fp8": "emulated"}


def proved(**sections):
    return choose_backends(make_config(**sections), CPU, torch.float32, self_test=True)


def test_a_kernel_that_disagrees_is_passed_over_or_refused(monkeypatch):
    monkeypatch.setattr(CpuFlash, "_band_rows", lambda *_: None)  # which drops the window
    windowed = MODEL | {"sliding_window": 8, "layer_types": ["full_attention", "sliding_attention"]}
    assert (proved().attention.key, proved().passed_over) == ("cpu", [])
    chosen = proved(model=windowed)
    assert chosen.attention.key == "matmuls" and "a sliding window" in "".join(chosen.passed_over)
    with pytest.raises(Refusal, match=r"kernels.attention=cpu failed its check .* off by .* a sliding window"):
        proved(model=windowed, kernels={"attention": "cpu"})


def test_fp8_falls_back_to_the_next_library_and_never_to_none(monkeypatch):
    monkeypatch.setattr(backends, "fp8_candidates", lambda *_: ["transformer_engine", "torchao"])
    monkeypatch.setattr(fp8, "_cast_by_engine", lambda x, *_: x @ x)
    chosen = proved(kernels={"fp8": "auto"})
    assert chosen.fp8 == "torchao" and "FP8: torchao" in str(chosen) and len(chosen.passed_over) == 1
    monkeypatch.setattr(fp8, "scale_of", lambda x, dtype: torch.ones(()))
    with pytest.raises(Refusal, match=r"kernels.fp8=auto failed .*transformer_engine raised.*torchao is off by"):
        proved(kernels={"fp8": "auto"})


def lopsided_linears(tp):
    """The largest value is 1 in the first half of each weight and 400 in the second. Results, by half."""
    normal, ops = normal_numbers(CPU, torch.float32), Ops(tp, fp8="emulated")
    x, grad, halves = normal(12, 20), normal(12, 20), normal(2, 2, 24, 20)
    halves *= torch.tensor([1, 400])[:, None, None] / halves.abs().amax((2, 3), keepdim=True)
    own = [whole.chunk(tp.size)[tp.rank].requires_grad_() for whole in (x, *halves.flatten(1, 2))]
    (hidden,) = ops.column(own[0], Linear(own[1], None))
    y = ops.row(hidden, Linear(own[2].T, None))
    results = hidden.T, y, *torch.autograd.grad(y, own, grad.chunk(tp.size)[tp.rank])
    return [result.detach().chunk(2 // tp.size) for result in results]


def one_step(**sections):
    config = make_config(train={"steps": 1}, **sections)
    return rank_steps(config, loud_weights(config), uneven_samples(config))


def on_one_rank():
    return lopsided_linears(ProcessGroupManager(Layout(), CPU).tp), one_step(kernels=FP8), one_step()


def on_tp_and_fsdp(runs):
    linears = lopsided_linears(ProcessGroupManager(Layout(dp=2, tp=2), CPU).tp)
    # More groups would split a KV head, whose gradient would then be rounded in parts.
    modes = {"mode": "fastest"}, {"mode": "smallest", "head_groups": 2}
    steps = [one_step(kernels=FP8, parallel={"tp": 2}, memory=memory) for memory in modes]
    for config in runs:
        rank_train(config)
        dist.barrier()
    return linears, steps


def test_fp8_on_tp_and_fsdp_equals_one_rank_and_resumes(tmp_path):
    def config(name, kernels=FP8, **run):
        return run_config(tmp_path, name, kernels=kernels, parallel={"tp": 2}, train={"steps": 4}, run=run)

    runs = [config("unbroken", stop_at_step=3), config("broken", stop_at_step=1), config("broken", stop_at_step=3)]
    ranks = run_ranks(4, on_tp_and_fsdp, [*runs, config("broken", kernels={})])
    ((linears, rounded, exact),) = run_ranks(1, on_one_rank)

    for rank in range(2):
        errors = [relative_error(own[0], halves[rank]) for own, halves in zip(ranks[rank][0], linears, strict=True)]
        print("lopsided shards:", errors)
        assert max(errors) < 2**-4  # one rounding to e4m3
    rounding = worst_errors(joined_steps([rounded]), joined_steps([exact]))[2][0]
    assert 0.02 < rounding < 0.5
    for mode in range(2):
        layout = worst_errors(joined_steps([steps[mode] for _, steps in ranks]), joined_steps([rounded]))
        print(f"FP8 against fp32: {rounding:.1e}; the layout against one rank:", layout)
        assert layout[2][0] < rounding / 4

    *losses, last = column(tmp_path / "broken", "loss")
    assert losses == column(tmp_path / "unbroken", "loss")
    saved = stored(tmp_path / "unbroken")[0]
    assert stored(tmp_path / "broken")[0].keys() == saved.keys()
    # The last step of "broken" ran without FP8, so its loss is Transformers' on the weights that FP8 had trained.
    weights = {key.removeprefix("weights/"): x for key, x in saved.items() if key.startswith("weights/")}
    samples, plain = open_samples(runs[0]), run_config(tmp_path, "plain", train={"steps": 1})
    (expected,) = reference(plain, weights, [samples[i] for i in range(12, 16)])
    assert last == pytest.approx(expected.loss, abs=LOSS_TOLERANCE, rel=0)


def test_a_device_without_a_working_compiler_is_found_before_the_first_step(monkeypatch):
    assert compiler_problem(CPU) is None
    monkeypatch.setattr(torch, "compile", mock.Mock(side_effect=RuntimeError("Failed to find C compiler\nand more")))
    assert "on meta: Failed to find C compiler. Install" in compiler_problem(torch.device("meta"))
