"""Checks that the model has an embedding for each id, and says how to get one if not."""

from typing import NamedTuple

import numpy as np

from ...parallel_state.errors import Refusal
from ..config.model import ModelConfig


class Vocabulary(NamedTuple):
    model: ModelConfig
    has_adapters: bool
    trained: str | None
    """Names the run or checkpoint that the weights come from, if `model.init` does not."""

    def check(self, ids: np.ndarray, place: str, first: int = 0, held: np.ndarray | None = None) -> None:
        """`ids` begin at token `first` of `place`. The advice makes room for all that are `held` with them."""
        size = self.model.vocab_size
        if ids.size and (ids.min() < 0 or ids.max() >= size):
            at = int(np.argmax((ids < 0) | (ids >= size)))
            needed = int((ids if held is None else held).max()) + 1
            way_out = "restore the data if it is damaged" if ids[at] < 0 else self.advice(needed)
            raise Refusal(
                f"{place} has token id {ids[at]} at token {first + at}, outside the vocabulary of "
                f"model.vocab_size={size}. Tokenise the data with the model's tokenizer, or {way_out}."
            )

    def advice(self, size: int) -> str:
        """Says how to get a model with `size` embeddings, in a clause that follows "or"."""
        model, trained, keys = self.model, self.trained, [f"model.vocab_size={size}"]
        if model.init == "random" and not trained:
            return f"set {keys[0]}"
        keys += ["model.grow_vocab=mean"]
        if self.has_adapters:  # They leave the embedding frozen.
            keys += ["lora.rank=0"]
        elif trained:
            keys += [f"model.init={trained}"]
        return f"add embeddings{' in another run.dir' * bool(trained)} with {' '.join(keys)}"
