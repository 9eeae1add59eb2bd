"""Generates on real ranks, noting the logits behind each token, and does the same with Transformers."""

from typing import NamedTuple

import numpy as np
import torch

from ithaca.engine.generation.generator import Generator
from ithaca.engine.generation.sampling import Sampling
from ithaca.engine.runtime.setup import start_runtime
from ithaca.engine.runtime.sharded_model import ShardedModel
from tests import oracle
from tests.experts import reference as experts
from tests.long_context import reference as long_context
from tests.models.families import MODELS as DENSE

PLAIN = {
    "llama": {"model_type": "llama", "tie_word_embeddings": True},
    "mistral": {"model_type": "mistral", "sliding_window": 7},
    "qwen2": {"model_type": "qwen2"},
    "qwen3": {"model_type": "qwen3"},
}
MODELS = PLAIN | DENSE | experts.MODELS | long_context.MODELS
LOGIT_TOLERANCE = 1e-4


class Case(NamedTuple):
    config: object
    weights: dict
    prompts: list
    max_tokens: int


def make_case(model, lengths=(37,), max_tokens=12, **sections):
    config, rng = oracle.make_config(model=model, **sections), np.random.default_rng(0)
    weights = (long_context if model["model_type"] in long_context.MODELS else oracle).loud_weights(config)
    # Transformers takes a padding token in a prompt for padding, and that is 0 here.
    prompts = [rng.integers(1, config.model.vocab_size, length).tolist() for length in lengths]
    return Case(config, weights, prompts, max_tokens)


def start_model(case, job):
    def fill(pieces):
        for name, piece in pieces.items():
            piece.data.copy_(case.weights[name][piece.slices])

    model = ShardedModel(case.config, start_runtime(case.config, job))
    model.fill_frozen(fill)
    fill(model.weight_pieces())
    return model


def never(number, tokens):
    return False


def rank_generate(cases, finished=never, **sampling):
    """For each case, the new tokens, and the logits that this rank chose from by prompt and position."""
    job, results = oracle.rank_job(cases[0].config), []
    for case in cases:
        seen = {}

        class Noting(Sampling):
            def choose(self, logits, prompt, position, seen=seen):
                seen[prompt, position] = logits.copy()
                return super().choose(logits, prompt, position)

        generator = Generator(start_model(case, job), job)
        results.append((generator.complete(case.prompts, case.max_tokens, finished, Noting(**sampling)), seen))
    return results


def transformers_model(case):
    model, weights = oracle.transformers_model(case.config.model), case.weights
    weights = experts.with_adapters(case.config, weights) if case.config.lora.rank else weights
    weights = long_context.as_transformers_holds(case.config.model, weights)
    assert set(model.load_state_dict(weights, strict=False).missing_keys) <= {"lm_head.weight"}
    model.set_experts_implementation("eager")
    model.generation_config.eos_token_id = None
    return model.eval()


def assert_as_transformers(case, by_rank):
    """`by_rank` has each rank's result for this case."""
    model, logits = transformers_model(case), {}
    for _, seen in by_rank:
        assert not logits.keys() & seen.keys(), "two ranks chose one token"
        logits |= seen
    for number, prompt in enumerate(case.prompts):
        theirs = model.generate(
            torch.tensor([prompt]),
            max_new_tokens=case.max_tokens,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        ours = np.stack([logits[number, len(prompt) - 1 + step] for step in range(case.max_tokens)])
        name = f"{case.config.model.model_type}, prompt {number}"
        np.testing.assert_allclose(ours, torch.cat(theirs.logits), atol=LOGIT_TOLERANCE, rtol=0, err_msg=name)
        assert all(tokens[number] == theirs.sequences[0, len(prompt) :].tolist() for tokens, _ in by_rank), name
