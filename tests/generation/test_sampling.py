import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from ithaca.engine.generation.sampling import GREEDY, Sampling
from ithaca.parallel_state import Refusal
from ithaca.tools.generate import sampling_from


@given(st.integers(0, 2**32), st.floats(0.05, 5), st.integers(0, 60), st.floats(0.01, 1))
def test_the_odds_are_those_of_transformers(seed, temperature, top_k, top_p):
    logits = np.random.default_rng(seed).normal(0, 3, 50).astype(np.float32)
    theirs = TemperatureLogitsWarper(temperature)(None, torch.from_numpy(logits).double()[None])
    theirs = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 50)(None, theirs))
    ours = torch.from_numpy(Sampling(temperature, top_k, top_p).tempered(logits))
    torch.testing.assert_close(ours.softmax(0), theirs[0].softmax(0), atol=1e-9, rtol=0)


def test_tokens_are_drawn_at_those_odds():
    odds, draws = np.array([0.5, 0.3, 0.15, 0.05]), 6000
    chosen = [Sampling(1.0, top_k=3).choose(np.log(odds), 0, position) for position in range(draws)]
    np.testing.assert_allclose(np.bincount(chosen, minlength=4) / draws, [*odds[:3] / 0.95, 0], atol=0.02)
    assert Sampling(1e-320).choose(np.log(odds), 0, 0) == GREEDY.choose(np.log(odds), 0, 0) == 0


def test_any_option_turns_sampling_on():
    assert sampling_from(None, None, None, None) == sampling_from(0, None, None, None) == GREEDY
    assert sampling_from(None, None, 0.9, None) == Sampling(1.0, top_p=0.9)
    assert sampling_from(None, None, None, 0) == Sampling(1.0)
    assert sampling_from(0.7, 5, None, 3) == Sampling(0.7, 5, 1.0, 3)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ((-1, None, None, None), "--temperature -1 must"),
        ((float("nan"), None, None, None), "--temperature nan must"),
        ((1, None, 90, None), "--top-p 90 must"),
        ((0, 5, None, None), "--top-k has no effect"),
    ],
)
def test_options_that_mean_nothing_are_refused(options, words):
    with pytest.raises(Refusal, match=words):
        sampling_from(*options)
