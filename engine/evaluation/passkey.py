"""Tests passkey retrieval: a number is hidden in filler and asked for at the end. The answer is only scored."""

from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np

from ...parallel_state.errors import Refusal
from ..config.data import DataConfig
from ..config.evaluation import EvalConfig
from ..config.model import ModelConfig
from ..config.schema import TokenizerSource
from ..data import Sample
from ..data.boundaries import choose_bos
from ..data.tokenizer import Tokenizer, open_tokenizer
from .scorer import Scorer

OPENING = "A pass key is hidden in this text."
FILLER = " The tide comes in. The boats go out. The gulls circle the harbour. Evening follows the day."
NEEDLE = " The pass key is {key}. Do not forget: the pass key is {key}."
QUESTION = " What is the pass key? The pass key is "


class Wording:
    """Holds the parts of the prompts, as tokens. The keys are the same for every model, length and depth."""

    def __init__(self, tokenizer: Tokenizer, trials: int, bos: int | None) -> None:
        keys = [str(10000 + 48271 * trial % 90000) for trial in range(1, trials + 1)]
        opening, self.filler, question = map(list, tokenizer.ids([OPENING, FILLER, QUESTION]))
        self.opening = opening if bos is None else [bos, *opening]
        self.needles = [list(ids) for ids in tokenizer.ids([NEEDLE.format(key=key) for key in keys])]
        self.endings = [list(ids) for ids in tokenizer.ids([QUESTION + key for key in keys])]
        # The space before the key may be a token of its own, or part of the key's first.
        self.answer_lengths = [len(ending) - _shared_start(ending, question) for ending in self.endings]

    def fixed_tokens(self, trial: int) -> int:
        return len(self.opening) + len(self.needles[trial]) + len(self.endings[trial])

    def fill(self, count: int) -> np.ndarray:
        """Returns `count` tokens of filler, which end with a whole sentence."""
        return np.array(self.filler)[np.arange(-count, 0) % len(self.filler)]


@dataclass(frozen=True)
class Prompts:
    """Has a prompt of `length` inputs for each depth and key. Only the answer's tokens are targets."""

    wording: Wording
    depths: list[float]
    length: int

    def __len__(self) -> int:
        return len(self.depths) * len(self.wording.needles)

    def __getitem__(self, i: int) -> Sample:
        words = self.wording
        depth, trial = divmod(i, len(words.needles))
        room = self.length + 1 - words.fixed_tokens(trial)
        before = round(self.depths[depth] * room)
        parts = words.opening, words.fill(before), words.needles[trial], words.fill(room - before), words.endings[trial]
        learned = np.arange(self.length + 1) > self.length - words.answer_lengths[trial]
        return Sample(np.concatenate(parts), np.zeros(0, np.int64), learned)

    def measure(self, scorer: Scorer) -> list[dict[str, Any]]:
        """Returns a row for each depth. As in greedy decoding, a key is retrieved if each token is the likeliest."""
        trials = range(len(self.wording.needles))
        tally = scorer.tally(self, self.length, (len(self.depths), len(trials)), lambda i, offsets: i)
        return [
            {
                "length": self.length,
                "depth": depth,
                "accuracy": sum(tally[i, trial].hits == tally[i, trial].targets for trial in trials) / len(trials),
                "loss": tally[i].loss,
            }
            for i, depth in enumerate(self.depths)
        ]


def passkey_prompts(
    settings: EvalConfig, model: ModelConfig, data: DataConfig, source: TokenizerSource | None
) -> list[Prompts]:
    """Returns the prompts of each length, the shortest first."""
    if not source:
        raise Refusal("passkey needs a tokenizer. Set data.tokenizer to `bytes`, or a Hugging Face folder or hub id.")
    tokenizer, seq_len = open_tokenizer(source), data.seq_len
    wording = Wording(tokenizer, settings.passkey_trials, choose_bos(tokenizer, data.bos))
    highest = max(map(max, [wording.opening, wording.filler, *wording.needles, *wording.endings]))
    if highest >= model.vocab_size:
        raise Refusal(
            f"passkey's prompt has token id {highest}, outside model.vocab_size={model.vocab_size}. "
            "Set data.tokenizer to the model's tokenizer."
        )
    shortest = max(map(wording.fixed_tokens, range(settings.passkey_trials))) - 1
    usual = [seq_len // divisor for divisor in (2, 4, 8) if seq_len // divisor >= shortest]
    lengths = sorted(set(settings.passkey_lengths or [seq_len, *usual]))
    if lengths[0] < shortest:
        raise Refusal(
            f"passkey's prompt takes {shortest} tokens, more than {lengths[0]}. Set eval.passkey_lengths higher."
        )
    if lengths[-1] > seq_len and model.rope_scaling and model.rope_scaling.rope_type == "dynamic":
        raise Refusal(
            f"eval.passkey_lengths has {lengths[-1]}, but dynamic model.rope_scaling is set for "
            f"data.seq_len={seq_len}. Raise data.seq_len."
        )
    return [Prompts(wording, sorted(set(settings.passkey_depths)), length) for length in lengths]


def _shared_start(a: list[int], b: list[int]) -> int:
    return len(list(takewhile(bool, map(int.__eq__, a, b))))
