"""Reads the data sources that plugins bring. A document is asked for when a sample needs it, and checked each time."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import xxhash
from numpy.typing import ArrayLike

from ...models.plugins import describe_error
from ...parallel_state.errors import Refusal
from ..config.data import Source
from .boundaries import Boundaries, Reading
from .shards import BoundedShard
from .tokenizer import Tokenizer
from .vocabulary import Vocabulary

DOCUMENTS_A_TICK = 256
PROBES = 32  # These documents are read twice at start-up, to find a source that is not deterministic.


class Encode:
    """Turns text into the ids of the run's tokenizer, which is opened only if this is called."""

    def __init__(self, tokenizer: Callable[[], Tokenizer], reading: Reading) -> None:
        self._tokenizer, self._reading = tokenizer, reading
        self.boundaries: Boundaries | None = None
        """This is set once a BOS or an EOS has been asked for."""

    def __call__(self, text: str, bos: bool = True, eos: bool = True) -> list[int]:
        ids = list(self._tokenizer().ids([text])[0])
        if not (bos or eos):
            return ids
        start, end = self.boundaries = self.boundaries or self._reading.boundaries(self._tokenizer())
        if bos and start is not None and ids[:1] != [start]:
            ids.insert(0, start)
        return [*ids, end] if eos else ids


class DataSource(Source):
    """Derive from it, and `register` the class. Its fields are its keys in an entry of `data.train` or `data.valid`."""

    def __len__(self) -> int:
        """Returns the number of documents."""
        raise NotImplementedError("the class has no __len__()")

    def document(self, index: int, encode: Encode) -> ArrayLike | tuple[ArrayLike, ArrayLike]:
        """Returns its ids, or those and a bool for each that says if it is learned. Every call must give the same."""
        raise NotImplementedError("the class has no document(index, encode)")

    def document_lengths(self) -> ArrayLike | None:
        """Returns each document's length, if that is known without reading it. Start-up then reads only a few."""
        return None


class PluginShard(BoundedShard):
    """It holds a bound and a checksum for each document, and no tokens."""

    def __init__(
        self, path: str, source: DataSource, encode: Encode, vocabulary: Vocabulary, tick: Callable[[], None]
    ) -> None:
        self.path, self._encode, self._vocabulary = path, encode, vocabulary
        self._source = source.model_copy()  # What it opens must not get into the config, which is copied and pickled.
        self._lock, self._recent = threading.Lock(), lru_cache(2)(self._document)
        with self._refusing("it cannot be opened"):
            count, given = len(self._source), self._source.document_lengths()
            lengths = np.zeros(count, np.int64) if given is None else _integers(given)
            if len(lengths) != count or lengths.min(initial=0) < 0:
                raise ValueError(f"document_lengths() must give {count:,} numbers, none negative")
        self._lengths, self._checksums = lengths, np.zeros(count, np.uint64)  # A checksum is 0 until it is known.
        self.is_sampled = given is not None
        probes = np.unique(np.linspace(0, count - 1, min(PROBES, count), dtype=np.int64)).tolist()
        for index in probes if self.is_sampled else range(count):
            lengths[index] = len(self._document(index)[0])
            if index % DOCUMENTS_A_TICK == 0:
                tick()
        for index in reversed(probes):
            self._document(index)
        self.edges = np.r_[0, np.cumsum(lengths)]
        digest = xxhash.xxh3_128(self.edges.astype("<i8").tobytes())
        digest.update(self._checksums[probes if self.is_sampled else slice(None)].astype("<u8").tobytes())
        if self.is_sampled:  # A key may have changed documents that were not read.
            digest.update(source.own_keys().encode())
        self.fingerprint = digest.hexdigest()

    def read(self, start: int, stop: int, vocabulary: Vocabulary) -> tuple[np.ndarray, np.ndarray]:
        first, bounds = self.bounds(start, stop)
        ids, learned = [], []
        for index, head in enumerate(bounds[:-1].tolist(), first):
            wanted, document = slice(max(start - head, 0), stop - head), self._recent(index)
            ids.append(document[0][wanted])
            learned.append(document[1][wanted])
        return np.concatenate(ids), np.concatenate(learned)

    def _document(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        with self._lock, self._refusing(f"document {index} cannot be read"):
            found: Any = self._source.document(index, self._encode)
            has_mask = isinstance(found, tuple) and len(found) == 2 and np.ndim(found[0]) == 1
            ids = _integers(found[0] if has_mask else found)
            learned = _integers(found[1]) if has_mask else np.ones_like(ids)
            if len(learned) != len(ids) or (learned & ~1).any():
                raise ValueError(f"it has {len(ids):,} ids, and needs as many bools to say which are learned")
            if self.is_sampled and len(ids) != self._lengths[index]:
                raise ValueError(f"it has {len(ids):,} ids, but document_lengths() gave {self._lengths[index]:,}")
        self._vocabulary.check(ids, f"{self.path}: document {index}")
        checksum = xxhash.xxh3_64_intdigest((2 * ids + learned).astype("<i8").tobytes()) or 1
        if int(self._checksums[index]) not in (0, checksum):
            raise Refusal(
                f"{self.path}: document {index} differs from one call to the next. Make it depend on its index and "
                "the source's keys alone, as with random.Random(index), or restore the data if that has changed."
            )
        self._checksums[index] = checksum
        return ids, learned.astype(bool)

    @contextmanager
    def _refusing(self, fault: str) -> Iterator[None]:
        try:
            yield
        except Refusal as error:
            raise Refusal(f"{self.path}: {error}") from None
        except Exception as error:
            cause = describe_error(error, type(self._source).__module__)
            raise Refusal(f"{self.path}: {fault}: {cause}. Mend the data source, or its keys.") from error


def _integers(values: Any) -> np.ndarray:
    array = np.asarray(values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "biu"):
        raise TypeError(f"{values!r:.60} is not a list of whole numbers")
    return array.astype(np.int64)
