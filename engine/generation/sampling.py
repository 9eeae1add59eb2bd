"""Chooses the next token from its logits. It imports no torch, so that the command line can check the settings."""

from typing import NamedTuple

import numpy as np


class Sampling(NamedTuple):
    """The temperature, `top_k` and `top_p` apply in that order, as in Transformers."""

    temperature: float = 0.0  # 0 takes the likeliest token.
    top_k: int = 0  # 0 keeps all tokens.
    top_p: float = 1.0
    seed: int = 0
    first_prompt: int = 0  # A caller that splits its prompts among several calls numbers them from here.

    def __str__(self) -> str:
        cuts = f", top-k {self.top_k}" * bool(self.top_k) + f", top-p {self.top_p:g}" * (self.top_p < 1)
        return f"temperature {self.temperature:g}{cuts}, seed {self.seed}" if self.temperature else "greedy"

    def choose(self, logits: np.ndarray, prompt: int, position: int) -> int:
        """The draw depends on the seed, the prompt's number and the position, and so not on the layout."""
        if not self.temperature:
            return int(logits.argmax())
        # Adding Gumbel noise draws from the softmax. Unlike a running sum, it is unmoved by rounding in other logits.
        noise = np.random.default_rng([self.seed, self.first_prompt + prompt, position]).gumbel(size=len(logits))
        return int((self.tempered(logits) + noise).argmax())

    def tempered(self, logits: np.ndarray) -> np.ndarray:
        """Returns the logits that are drawn from. A token that is cut off has minus infinity."""
        with np.errstate(over="ignore"):
            scaled = (logits.astype(np.float64) - logits.max()) / self.temperature
        if 0 < self.top_k < len(scaled):
            scaled[scaled < np.partition(scaled, -self.top_k)[-self.top_k]] = -np.inf
        if self.top_p < 1:
            falling = np.argsort(-scaled, kind="stable")
            running = np.exp(scaled[falling]).cumsum()
            scaled[falling[1 + np.searchsorted(running, self.top_p * running[-1]) :]] = -np.inf
        return scaled


GREEDY = Sampling()
