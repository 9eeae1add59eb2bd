"""Reads and verifies the tensors of a checkpoint. A rank fetches only the blocks around what it wants."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..storage.threads import read_ahead
from .boxes import Box, Values, covering_runs, intersection, shape_of
from .files import CorruptCheckpoint
from .index import VALUE_BYTES, Index, Stack
from .manifest import INDEX, ListedFiles
from .shard_files import BLOCK_BYTES, ShardFile, ShardReader, blocks_around, shard_name

REQUEST_BLOCKS = 32  # Neighbouring values are read together, up to this many blocks.


class Extent(NamedTuple):
    """Names a box of a tensor that lies in one piece, from byte `start` to `stop` of a shard."""

    key: str
    box: Box
    shard: int
    start: int
    stop: int


class Request(NamedTuple):
    shard: int
    blocks: range
    extents: list[Extent]


class StackedTensors:
    def __init__(self, files: ListedFiles) -> None:
        self._files, self._reader, manifest = files, ShardReader(), files.manifest
        self._stacks = [Stack(keys, manifest.tensors[keys[0]]) for keys in manifest.stacks]
        self._places = {key: (number, i) for number, keys in enumerate(manifest.stacks) for i, key in enumerate(keys)}

    def file_sizes(self) -> dict[str, int]:
        save_id = self._files.manifest.id
        return {shard_name(save_id, shard): self._shard(shard).size for shard in self._index.shard_bytes}

    def read(self, wanted: Mapping[str, Box]) -> Iterator[Values]:
        """Yields checked boxes that cover the wanted ones. They may reach beyond them, but never overlap."""
        for request, content in self._fetch(self.requests(wanted)):
            first = request.blocks.start * BLOCK_BYTES
            for key, box, _, start, stop in request.extents:
                yield Values(key, box, content[start - first : stop - first])

    def check_structure(self) -> None:
        """Checks, without reading a shard, that each value is stored once."""
        self._check_tiling(range(len(self._stacks)))

    def verify(self, share: int, shares: int) -> None:
        self._check_tiling(range(share, len(self._stacks), shares))
        for _ in self._fetch(self.requests_to_verify(share, shares)):
            pass

    def requests(self, wanted: Mapping[str, Box]) -> Iterator[Request]:
        joined = None
        for extent in self._extents(wanted):
            blocks = blocks_around(extent.start, extent.stop)
            follows = (
                joined and joined.shard == extent.shard and joined.blocks.start <= blocks.start <= joined.blocks.stop
            )
            if joined and follows and blocks.stop - joined.blocks.start <= REQUEST_BLOCKS:
                joined.extents.append(extent)
                joined = joined._replace(blocks=range(joined.blocks.start, max(joined.blocks.stop, blocks.stop)))
                continue
            if joined:
                yield joined
            joined = Request(extent.shard, blocks, [extent])
        if joined:
            yield joined

    def requests_to_verify(self, share: int, shares: int) -> Iterator[Request]:
        """All shards' blocks are laid end to end, and each share is an even part of them."""
        shards, sizes = np.array([*self._index.shard_bytes.items()], np.int64).reshape(-1, 2).T
        edges = np.concatenate([[0], np.cumsum(-(-sizes // BLOCK_BYTES))])
        low, high = (int(edges[-1]) * part // shares for part in (share, share + 1))
        for place in range(np.searchsorted(edges, low, "right") - 1, np.searchsorted(edges, high)):
            first, stop = edges[place : place + 2].tolist()
            blocks = range(max(low, first) - first, min(high, stop) - first)
            for start in range(0, len(blocks), REQUEST_BLOCKS):
                yield Request(int(shards[place]), blocks[start : start + REQUEST_BLOCKS], [])

    def _extents(self, wanted: Mapping[str, Box]) -> Iterator[Extent]:
        """A rank wants the same box of many tensors of a stack, so it searches the index once for all of them."""
        alike = defaultdict(list)
        for (stack, place), box in sorted((self._places[key], box) for key, box in wanted.items() if all(box)):
            alike[stack, box].append(place)
        least, most = BLOCK_BYTES // VALUE_BYTES, (REQUEST_BLOCKS - 1) * BLOCK_BYTES // VALUE_BYTES
        for (stack, box), places in alike.items():
            for chunk, start in self._index.meeting(stack, (range(places[0], places[-1] + 1), *box)):
                tensors, stored = chunk.box[0], chunk.box[1:]
                tensor_bytes = VALUE_BYTES * math.prod(shape_of(stored))
                runs = [*covering_runs(stored, intersection(stored, box), least, most)]
                for place in places[bisect_left(places, tensors.start) : bisect_left(places, tensors.stop)]:
                    key, origin = self._stacks[stack].keys[place], start + (place - tensors.start) * tensor_bytes
                    for skipped, part in runs:
                        first = origin + VALUE_BYTES * skipped
                        yield Extent(key, part, chunk.shard, first, first + VALUE_BYTES * math.prod(shape_of(part)))

    def _fetch(self, requests: Iterable[Request]) -> Iterator[tuple[Request, np.ndarray]]:
        def fetch(request: Request) -> tuple[Request, np.ndarray]:
            return request, self._reader.read(self._shard(request.shard), request.blocks)

        for fetched in read_ahead(fetch, requests, self._files.path):
            self._files.tick()
            yield fetched

    def _shard(self, shard: int) -> ShardFile:
        return ShardFile.of(self._files.path, self._files.manifest.id, shard, self._index.shard_bytes[shard])

    def _check_tiling(self, stacks: range) -> None:
        for stack in stacks:
            if not self._index.is_tiled(stack):
                key = self._stacks[stack].keys[0][:120]
                raise CorruptCheckpoint(f"{self._files.path / INDEX} does not hold each element of {key} once")

    @cached_property
    def _index(self) -> Index:
        manifest = self._files.manifest
        try:
            return Index.decode(self._stacks, self._files.read(INDEX), manifest.chunks, manifest.ranks)
        except ValueError as error:
            raise CorruptCheckpoint(f"{self._files.path / INDEX} is invalid: {str(error)[:300]}") from None
