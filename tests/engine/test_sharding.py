"""What sharding sends and holds, and work that a step leaves out."""

import re
from collections import Counter
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from ithaca.engine.plan.memory import memory_options
from ithaca.engine.plan.warnings import setting_warnings
from ithaca.engine.runtime import flat_weights
from ithaca.models.offload import Offloader
from ithaca.models.ops.main_grad import MainGrad, add_gradient
from tests.oracle import (
    assert_matches,
    assert_same,
    joined_steps,
    loud_weights,
    make_config,
    make_sample,
    rank_steps,
    reference,
    start_trainer,
    uneven_samples,
)
from tests.ranks import run_ranks


def steps_with_large_weights(config, weights, samples):
    with mock.patch.object(flat_weights, "LEAST_MESSAGE", 500):  # Only K, V and the norms share a collective.
        return rank_steps(config, weights, samples)


@pytest.mark.parametrize("mode", ["fastest", "lean"])
def test_weights_that_travel_alone_match_transformers_where_ranks_do_not_divide_them(mode):
    config = make_config(train={"global_batch": 6, "micro_batch": 1}, memory={"mode": mode})
    weights, samples = loud_weights(config), uneven_samples(config)
    steps = joined_steps(run_ranks(3, steps_with_large_weights, config, weights, samples))
    assert_same(steps, reference(config, weights, samples))


def values_moved_in_each_step(config):
    trainer, samples, moved = start_trainer(config, loud_weights(config)), uneven_samples(config), []

    def counting(name, times):
        real = getattr(flat_weights, name)

        def counted(x, *rest, **named):
            moved[-1][name] += times * x.numel()
            return real(x, *rest, **named)

        return mock.patch.object(flat_weights, name, counted)

    with counting("all_gather", 2), counting("reduce_scatter", 1):
        for step in range(2):
            moved.append(Counter())
            totals = trainer.compute_gradients(trainer.batcher(samples, step * config.train.global_batch))
            trainer.update(1e-3, totals.grad_norm)
    return moved


def values_in(shapes, part=""):
    return sum(np.prod(shape) for name, shape in shapes.items() if part in name)


EVEN = {"vocab_size": 100}  # Two ranks need no padding.


def test_kept_weights_and_gradients_travel_once_a_step_as_in_plain_data_parallelism():
    config = make_config(model=EVEN)
    whole = values_in(config.model.parameter_shapes())
    assert run_ranks(2, values_moved_in_each_step, config)[0] == [{"all_gather": whole, "reduce_scatter": whole}] * 2


def test_only_the_last_layers_and_the_tables_travel_in_each_of_two_micro_batches():
    config = make_config(model=EVEN, memory={"reshard_weights_layers": 1, "reshard_gradients_layers": 1})
    shapes = config.model.parameter_shapes()
    layer, tables = values_in(shapes, "layers.0."), values_in(shapes) - values_in(shapes, "layers.")
    expected = {"all_gather": layer + 2 * (2 * layer + tables), "reduce_scatter": layer + 2 * (layer + tables)}
    assert run_ranks(2, values_moved_in_each_step, config)[0][1] == expected


def test_frozen_weights_are_gathered_once_for_the_run():
    config = make_config(model=EVEN, lora={"rank": 4})
    base, adapters = values_in(config.model.parameter_shapes()), values_in(config.trained_shapes())
    first, second = run_ranks(2, values_moved_in_each_step, config)[0]
    assert (first["all_gather"], second["all_gather"]) == (base + adapters, adapters)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.tuples(*[st.integers(0, 6)] * 4), max_size=6))
def test_a_main_grad_is_the_sum_of_its_terms_whichever_views_they_come_through(boxes):
    weights, expected = torch.zeros(6, 6), torch.zeros(6, 6)
    main_grad, empty = MainGrad(weights), torch.empty
    with mock.patch.object(torch, "empty", lambda *args, **named: empty(*args, **named).fill_(torch.nan)):
        for term, (top, bottom, left, right) in enumerate(boxes, 1):
            box = slice(top, bottom), slice(left, right) if left < right else slice(None)
            add_gradient(weights[box], torch.full_like(weights[box], term))
            expected[box] += term
        assert torch.equal(main_grad.take(), expected.flatten())


def head_flops(config, learned):
    trainer = start_trainer(config, loud_weights(config))
    sample = replace(make_sample(config, np.random.default_rng(0), []), learned=learned)
    with FlopCounterMode(display=False) as counter:
        trainer.compute_gradients(trainer.batcher([sample], 0))
    # The blocks' matmuls are inside operators of their own, which the counter does not see into.
    return sum(counter.get_flop_counts()["Global"].get(op, 0) for op in (torch.ops.aten.mm, torch.ops.aten.addmm))


@pytest.mark.parametrize("tp", [1, 2])
def test_tokens_without_a_target_cost_no_head_matmul(tp):
    config = make_config(model=EVEN, parallel={"tp": tp}, train={"global_batch": 1}, memory={"loss_tile_tokens": 12})
    learned = np.isin(np.arange(33), [2, 3, 4, 5, 6, 7, 8, 30])
    whole, quarter = (sum(run_ranks(tp, head_flops, config, mask)) for mask in (None, learned))
    assert whole == 4 * quarter > 0


@pytest.mark.parametrize(
    ("ranks", "parallel", "memory"),
    [
        (2, {"sp": 2}, {"mode": "smallest", "keep_inputs_every": 3}),
        (4, {"pp": 2}, {"keep_inputs_every": 2, "reshard": True}),
    ],
    ids=["sp2 offloaded", "pp2 dp2 resharded"],
)
def test_a_run_that_keeps_few_inputs_matches_transformers(ranks, parallel, memory):
    model = {"num_hidden_layers": 5, "tie_word_embeddings": True}
    assert_matches(ranks, model=model, parallel=parallel, memory=memory, train={"steps": 2})


@pytest.mark.parametrize("shape", [(0, 8), (64, 8), (65, 8), (1000, 3)])
def test_an_offloaded_tensor_is_stored_in_pieces_that_pinning_does_not_round_up(shape):
    x, offloader = torch.randn(shape), Offloader(torch.device("cpu"))
    with mock.patch.object(torch, "empty", wraps=torch.empty) as empty:
        handle = offloader.offload([x])
    sizes = [call.args[0] for call in empty.call_args_list]
    assert sum(sizes) == x.numel() and all(size.bit_count() <= 1 for size in sizes)
    assert torch.equal(handle.take()[0], x)


@pytest.mark.parametrize(
    ("ranks", "memory", "idle"),
    [
        (1, {"reshard_gradients_layers": 1}, ["reshard_gradients_layers"]),
        (1, {"reshard_weights_layers": 1}, ["reshard_weights_layers"]),
        (2, {"reshard": True, "reshard_weights_layers": 0, "reshard_gradients_layers": 1}, ["reshard"]),
        (2, {"reshard": True, "reshard_gradients_layers": 1}, []),
    ],
)
def test_a_key_of_resharding_that_does_nothing_is_named(ranks, memory, idle):
    config = make_config(memory=memory)
    lines = setting_warnings(config, config.parallel.layout(ranks), memory_options(config, "fastest", "cpu"))
    assert re.findall(r"memory\.(\w+) has no effect", "\n".join(lines)) == idle
