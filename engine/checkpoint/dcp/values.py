"""Reads the values of a box from the chunks that meet it."""

import math
from collections.abc import Iterator

import numpy as np
import xxhash

from ....parallel_state.errors import Failure
from ...storage.locations import Location
from .. import boxes
from ..boxes import Box, Values, box_at, covering_runs, intersection, shape_of
from ..files import CorruptCheckpoint, reading
from .chunks import ITEM_BYTES, StoredTensor, locate_values


def read_values(key: str, tensor: StoredTensor, wanted: Box, folder: Location) -> Iterator[Values]:
    """A chunk with a checksum is small, and is read whole. Others may be of any size."""
    for chunk in tensor.chunks:
        stored = box_at(chunk.offset, chunk.shape)
        if not (common := intersection(stored, wanted)):
            continue
        with reading(folder / chunk.file) as file:
            start, dtype = locate_values(file, chunk)
            most = boxes.CHUNK_BYTES // (item_bytes := ITEM_BYTES[dtype])
            for skipped, box in [(0, stored)] if chunk.checksum else covering_runs(stored, common, most, most):
                raw = np.empty(item_bytes * math.prod(shape_of(box)), np.uint8)
                file.seek(start + skipped * item_bytes)
                if file.readinto(raw) != len(raw):  # type: ignore[attr-defined]
                    raise Failure(f"{file.name} changed while it was read; try again")
                if chunk.checksum and xxhash.xxh3_64_hexdigest(raw.data) != chunk.checksum:
                    where = f"in the tensor at byte {chunk.start:,}"
                    raise CorruptCheckpoint(f"{file.name} does not match its checksum, {where}")
                yield Values(key, box, raw, dtype)
