"""Samples that are cut from a source every `seq_len` tokens, wherever its documents end."""

from .corpus import Corpus, Cut
from .order import Order, Walk


class Windows:
    """A source's windows, by position."""

    def __init__(self, corpus: Corpus, order: Order) -> None:
        self.corpus, self._walk, self.per_epoch = corpus, Walk(order), order.windows

    def cut(self, position: int) -> Cut:
        return window(self.corpus, self._walk.order.seq_len, self._walk.window(position))

    def epochs(self, position: int) -> float:
        return position / self.per_epoch


def window(corpus: Corpus, seq_len: int, number: int) -> Cut:
    """The one after the last whole window is padded."""
    return Cut(corpus, seq_len, [(number * seq_len, min((number + 1) * seq_len + 1, corpus.size))])
