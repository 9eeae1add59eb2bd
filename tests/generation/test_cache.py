"""What generation holds and does as the context grows, and how it leaves the model."""

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from ithaca.engine.generation.generator import Generator
from ithaca.engine.job.job import Job
from ithaca.models.batch import MicroBatch
from ithaca.parallel_state.errors import Failure, Interrupted
from tests.engine.test_parity import layout
from tests.generation.reference import MODELS, make_case, never, rank_generate, start_model
from tests.long_context.reference import DEEPSEEK, QWEN
from tests.plugins.test_plugins import on_ranks
from tests.ranks import run_ranks


def held_and_flops(cases):
    """For each case, the values in this rank's cache after two tokens, and the arithmetic of the second."""
    job, results = Job(), []
    for case in cases:
        model, batches, flops = start_model(case, job), list[MicroBatch](), []
        model.stages[0].register_forward_pre_hook(lambda _, args, batches=batches: batches.append(args[1]))
        with FlopCounterMode(display=False) as counter:

            def note(number, tokens, flops=flops):
                flops.append(counter.get_total_flops())

            Generator(model, job).complete(case.prompts, 2, note)
        [cache] = batches[-1].continued
        tensors = [x for own in cache.keys_and_values.values() for x in own.tensors]
        tensors += [x for by_heads in cache.states.values() for state in by_heads.values() for x in state]
        results.append((sum(x.numel() for x in tensors), flops[1] - flops[0]))
    return results


@pytest.mark.slow
def test_the_ranks_hold_one_copy_of_the_cache_and_a_tokens_work_is_linear_in_it():
    """There are more ranks than KV heads, over which a cache that was split by head would be copied."""
    (ranks, parallel), lengths = layout("sp2 ring2"), (127, 255, 383)
    models = [MODELS["llama"] | {"num_key_value_heads": 1}, DEEPSEEK, MODELS["mistral"], QWEN]
    cases = [make_case(model, [length], parallel=parallel) for model in models for length in lengths]
    figures = np.array(run_ranks(ranks, held_and_flops, cases)).reshape(ranks, len(models), len(lengths), 2)
    (llama, latent, windowed, hybrid), flops = figures[..., 0].swapaxes(0, 1), figures[..., 1].sum(0)
    tokens = np.array(lengths) + 1
    assert llama.sum(0).tolist() == (tokens * 2 * (8 + 8)).tolist()  # Two layers have a key and a value of 8.
    assert (llama.max(0) <= (tokens / ranks + 2) * 2 * (8 + 8)).all()
    assert latent.sum(0).tolist() == (tokens * 2 * (4 + 12)).tolist()  # It is the rotary key and the latent.
    assert windowed.sum(0).tolist() == [7 * 2 * 4 * (8 + 8)] * 3
    assert np.diff(hybrid.sum(0)).tolist() == [128 * 4 * (16 + 16)] * 2  # Only its one softmax layer grows.
    assert not np.diff(flops, n=2).any() and (np.diff(flops)[[0, 1, 3]] > 0).all() and not np.diff(flops[2]).any()


def with_and_without_a_cache(parallel):
    model = {"model_type": "conv_hybrid", "conv_taps": 3, "sublayers": [{"type": "sparse_mlp", "layers": [1]}]}
    case, job = make_case(model, (23, 1, 2), max_tokens=6, parallel=parallel), Job()
    [(written, _)], model = rank_generate([case]), start_model(case, job)
    # A prompt is read by the training pass, so all but the last step of this use no cache.
    again = [prompt + tokens[:end] for prompt, tokens in zip(case.prompts, written, strict=True) for end in range(6)]
    return written, np.reshape(Generator(model, job).complete(again, 1, never), (3, 6)).tolist()


@pytest.mark.slow
def test_a_plugins_mixer_generates_alike_on_any_layout():
    [(alone, _)] = on_ranks(1, with_and_without_a_cache, {})
    ranks, parallel = layout("tp2 sp2 ring2")
    assert all(both == (alone, alone) for both in on_ranks(ranks, with_and_without_a_cache, parallel))
    assert len({token for tokens in alone for token in tokens}) > 6


def ends_early(number, tokens):
    return len(tokens) > number


@pytest.mark.slow
def test_a_sample_depends_on_the_seed_and_neither_on_the_layout_nor_on_other_prompts():
    def sample(text, finished=never, seed=0):
        ranks, parallel = layout(text)
        case = make_case(MODELS["qwen3_moe"], (9, 4, 6), max_tokens=5, parallel=parallel)
        return run_ranks(ranks, rank_generate, [case], finished, temperature=1.0, top_k=20, seed=seed)[-1][0][0]

    alone = sample("dp1")
    assert sample("tp2 dp2", ends_early) == [tokens[: number + 1] for number, tokens in enumerate(alone)]
    assert all(other != tokens for other, tokens in zip(sample("dp1", seed=1), alone, strict=True))


def failures():
    case, job = make_case(MODELS["llama"], parallel={"sp": 2}), Job()
    model = start_model(case, job)
    generator, norm = Generator(model, job), model.weights["model.norm.weight"]
    first, sound = generator.complete(case.prompts, 3, never), norm.clone()
    norm.fill_(torch.nan)  # The weights that the last call gathered must not outlive it.
    with pytest.raises(Failure, match="logits are not finite"):
        generator.complete(case.prompts, 3, never)
    norm.copy_(sound)
    assert generator.complete(case.prompts, 3, never) == first
    with pytest.raises(Interrupted):
        generator.complete(case.prompts, 3, lambda number, tokens: job.rank == 1 and job.request_stop())


def test_all_ranks_fail_or_stop_together():
    run_ranks(2, failures, timeout_s=120)
