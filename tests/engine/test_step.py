"""What a step promises besides matching Transformers."""

import math
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist

from ithaca.engine.config.optimizer import OptimizerConfig
from ithaca.engine.data import Sample
from ithaca.engine.job.job import Job
from ithaca.engine.plan.fit import check_fit
from ithaca.engine.plan.flops import document_flops
from ithaca.engine.plan.memory import memory_options
from ithaca.engine.runtime.batches import Batcher
from ithaca.engine.runtime.setup import start_runtime
from ithaca.engine.runtime.trainer import Trainer
from ithaca.engine.training.guard import Guard
from ithaca.parallel_state import Failure, ProcessGroupManager, Refusal
from tests.oracle import (
    joined_steps,
    loud_weights,
    make_config,
    make_sample,
    rank_steps,
    reference,
    relative_error,
    run_ithaca,
    start_trainer,
    transformers_model,
    uneven_samples,
)
from tests.ranks import run_ranks
from tests.watching import LargestTensor


def norm_gradient_from_256_and_1(config):
    trainer = start_trainer(config, loud_weights(config))
    share = 256 if dist.get_rank() == 0 else 1

    def plant_gradient(head, arguments):
        _, weight, *_ = arguments
        weight.register_hook(lambda grad: torch.full_like(grad, share))
        assert weight.dtype == torch.bfloat16
        assert not torch.autograd.is_multithreading_enabled(), "on a GPU, the backward pass would leave this thread"

    trainer.stages[0].lm_head.register_forward_pre_hook(plant_gradient, prepend=True)
    trainer.compute_gradients(trainer.batcher(uneven_samples(config), 0))
    return trainer.gradient_pieces()["model.norm.weight"].data


def test_gradients_are_summed_over_tp_in_fp32():
    config = make_config(parallel={"tp": 2}, train={"dtype": "bf16", "global_batch": 2})
    assert all((grad == 257).all() for grad in run_ranks(2, norm_gradient_from_256_and_1, config))


@pytest.mark.parametrize(
    ("ranks", "parallel", "memory"),
    [
        (4, {"tp": 2, "sp": 2}, {}),
        pytest.param(1, {}, {"mode": "lean"}, marks=pytest.mark.slow),
        (4, {"ring": 2, "pp": 2}, {"mode": "smallest", "tile_tokens": 4}),
    ],
    ids=["tp2 sp2", "lean and compiled", "ring2 pp2 smallest"],
)
def test_bf16_is_no_worse_than_transformers_in_bf16(ranks, parallel, memory):
    config = make_config(
        parallel=parallel,
        memory=memory,
        train={"dtype": "bf16", "steps": 1, "compile": ranks == 1},
        data={"document_mask": False},
    )
    weights, samples = loud_weights(config), uneven_samples(config)
    exact, ours = reference(config, weights, samples)[0].grads, run_ithaca(ranks, config, weights, samples)[0].grads
    model, rows = transformers_model(config.model), torch.from_numpy(np.stack([s.tokens for s in samples]))
    model.load_state_dict(weights)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    model(rows[:, :-1], labels=rows[:, 1:], shift_labels=rows[:, 1:].contiguous()).loss.backward()
    theirs = {name: parameter.grad for name, parameter in model.named_parameters()}
    assert all(grad.dtype == torch.float32 for grad in ours.values())
    # The error of a norm's eight numbers is mostly luck, so the vectors are judged together.
    vectors = [name for name, grad in exact.items() if grad.dim() == 1]
    for names in [vectors, *([name] for name in exact if name not in vectors)]:
        mine, other, wanted = (torch.cat([grads[name] for name in names]) for grads in (ours, theirs, exact))
        assert 1e-3 < relative_error(mine, wanted) <= 1.5 * relative_error(other, wanted), names


def own_tokens_and_targets(config):
    batcher = Batcher(config, ProcessGroupManager(config.parallel.layout(dist.get_world_size()), torch.device("cpu")))
    (batch,) = batcher([Sample(np.arange(33), np.empty(0, np.int64))] * 2, 0).micro_batches
    return torch.stack([batch.tokens, batch.positions, batch.targets], dim=1).tolist()


@pytest.mark.parametrize("parallel", [{"sp": 2}, {"ring": 2}, {"sp": 2, "ring": 2}], ids=str)
def test_targets_are_shifted_before_the_split(parallel):
    config = make_config(parallel=parallel, train={"global_batch": 2})
    by_rank = run_ranks(2 ** len(parallel), own_tokens_and_targets, config)
    assert sorted(row for rows in by_rank for row in rows) == sorted([[i, i, i + 1] for i in range(32)] * 2)


def operators_of_the_passes(config):
    trainer = start_trainer(config, loud_weights(config))
    batch = trainer.batcher([make_sample(config, np.random.default_rng(0), [100])], 0)
    trainer.compute_gradients(batch)
    with LargestTensor() as seen, trainer.sharding.step(len(batch.micro_batches)):
        trainer._passes.run(batch.micro_batches, batch.shape)
    return seen.operators, seen.elements


@pytest.mark.parametrize(("mode", "attention_passes"), [("fastest", 1), ("lean", 1), ("smallest", 2)])
def test_no_host_synchronisation_no_square_mask_and_no_needless_attention(mode, attention_passes):
    model = {"sliding_window": 300, "layer_types": ["full_attention", "sliding_attention"], "vocab_size": 1000}
    config = make_config(
        model=model,
        parallel={"tp": 2, "sp": 2},
        memory={"mode": mode},
        data={"seq_len": 2048},
        train={"global_batch": 1},
    )
    for operators, largest in run_ranks(4, operators_of_the_passes, config):
        assert not {"_local_scalar_dense", "item", "nonzero", "masked_select", "unique"} & set(operators)
        assert largest < 2048 * 2048 / 12  # also less than this rank's logits
        flash = "_scaled_dot_product_flash_attention_for_cpu"
        assert operators.count(flash) == attention_passes * operators.count(f"{flash}_backward") > 0


def beats_in_a_step(config):
    beats = []
    trainer = Trainer(config, start_runtime(config, Job()), lambda: beats.append(1))
    trainer.compute_gradients(trainer.batcher(uneven_samples(config), 0))
    return len(beats)


def test_the_watchdog_hears_of_each_block_in_each_direction():
    assert run_ranks(1, beats_in_a_step, make_config(train={"global_batch": 2}, memory={"mode": "lean"})) == [4]


def exchanges_in_a_forward_pass(config):
    trainer = start_trainer(config, loud_weights(config))
    with LargestTensor() as seen, torch.no_grad():
        trainer.stages[0](None, trainer.batcher(uneven_samples(config), 0).micro_batches[0])
    return seen.operators.count("alltoall_base_"), seen.operators.count("column_matmul")


@pytest.mark.parametrize(("by_document", "exchanges"), [(False, 8), ("auto", 0)])
def test_q_k_and_v_share_a_matmul_and_whole_rows_need_no_exchange(by_document, exchanges):
    config = make_config(parallel={"sp": 2, "by_document": by_document}, data={"document_mask": False})
    assert run_ranks(2, exchanges_in_a_forward_pass, config) == [(exchanges, 4)] * 2  # two layers


def steps_that_must_not_recompile(config):
    from torch._dynamo.utils import counters

    trainer, samples = start_trainer(config, loud_weights(config)), uneven_samples(config)
    trainer.compute_gradients(trainer.batcher(samples, 0))
    with torch.compiler.set_stance("fail_on_recompile"):
        for first in (8, 16):
            trainer.compute_gradients(trainer.batcher(samples, first))
    return counters["stats"]["unique_graphs"], len(counters["graph_break"])


def test_blocks_share_their_compiled_regions_whatever_the_documents():
    config = make_config(model={"num_hidden_layers": 4}, train={"compile": True})
    assert run_ranks(1, steps_that_must_not_recompile, config) == [(4, 0)]  # two in a block, two in the loss


def steps_with_late_collectives(config, weights, samples):
    """Each transfer reads its send buffer 50 ms late, when it is waited for, so a reused buffer would show."""

    class Late:
        def __init__(self, start):
            self.start = start

        def wait(self):
            time.sleep(0.05)
            self.start().wait()

    for name in ("all_to_all_single", "broadcast"):
        real = getattr(dist, name)
        setattr(dist, name, lambda *args, real=real, **kwargs: Late(lambda: real(*args, **kwargs)))
    return rank_steps(config, weights, samples)


@pytest.mark.parametrize("parallel", [{}, {"sp": 2}, {"ring": 2}, {"tp": 2}], ids=["dp2", "sp2", "ring2", "tp2"])
def test_overlap_changes_no_bit(parallel):
    on, off = (
        make_config(
            model={"num_hidden_layers": 1},
            parallel=parallel,
            memory={"mode": "lean", "head_groups": 3, "overlap_groups": overlap},
            train={"steps": 1, "global_batch": 2},
        )
        for overlap in (True, False)
    )
    weights, samples = loud_weights(on), uneven_samples(on)
    (late,) = joined_steps(run_ranks(2, steps_with_late_collectives, on, weights, samples))
    (plain,) = run_ithaca(2, off, weights, samples)
    assert late.loss == plain.loss
    torch.testing.assert_close(late.grads, plain.grads, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 0.8, 0.6, 0.4, 0.2]),
        ("cosine", [0.5, 1, 0.6 + 0.4 * math.sqrt(0.5), 0.6, 0.6 - 0.4 * math.sqrt(0.5), 0.2]),
        ("wsd", [0.5, 1, 1, 1, 0.6, 0.2]),
    ],
)
def test_schedules(schedule, rates):
    config = OptimizerConfig(lr=1, schedule=schedule, warmup_steps=2, min_lr_ratio=0.2, decay_share=1 / 3)
    assert [config.rate(step, 6, 2) for step in range(1, 7)] == pytest.approx(rates)
    assert config.rate(6, 6, 10) == pytest.approx(0.6)


def test_the_guard_skips_spikes_and_stops_after_several():
    guard = Guard(OptimizerConfig(spike_factor=3, spike_window=3, max_skipped_steps=2))
    skipped = [bool(guard.skip_reason(1.0, norm)) for norm in (1, 50, 1, 2.9, 9, 2, math.nan)]
    assert skipped == [False, False, False, False, True, False, True]
    guard.check(7)
    assert "not finite" in guard.skip_reason(math.inf, 1.0)
    with pytest.raises(Failure, match="2 steps in a row were skipped, up to step 8"):
        guard.check(8)


def test_flops_equal_torchs_count():
    from torch.utils.flop_counter import FlopCounterMode

    config = make_config()
    with FlopCounterMode(display=False) as counter:
        transformers_model(config.model)(torch.zeros(1, 32, dtype=torch.int64)).logits.sum().backward()
    masked = config.model.spec.mixing_flops([31])  # Eager attention computes these pairs too.
    assert document_flops(config, 32) + masked == counter.get_total_flops()


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"parallel": {"tp": 16}}, "parallel.tp=16 exceeds model.num_attention_heads=8"),
        ({"parallel": {"tp": 4}, "model": {"vocab_size": 9}}, "embed_tokens.weight, of shape .9, 32., leaves a rank"),
        ({"parallel": {"pp": 3}}, "makes 3 stages, more than model.num_hidden_layers=2"),
        ({"parallel": {"pp": 2, "pp_layers": [1, 2]}}, "needs 2 numbers that add up to"),
        ({"parallel": {"pp_interleave": 2}}, "need parallel.pp above 1"),
        ({"parallel": {"pp": 2}, "memory": {"keep_inputs_every": 2}}, "needs two recomputed layers in a row"),
        ({"memory": {"recompute_layers": 0, "head_groups": 2}}, "memory.head_groups=2 acts on recomputed layers"),
    ],
)
def test_what_cannot_work_is_refused_by_name(sections, message):
    config = make_config(**sections)
    with pytest.raises(Refusal, match=message):
        check_fit(config)
        memory_options(config, "fastest", "cpu")
