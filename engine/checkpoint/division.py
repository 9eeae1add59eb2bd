"""Divides the writing of a checkpoint among the ranks, once for each job.

A rank tells rank 0 each distinct box that it holds, with a digest of the keys that have that box. The keys behind a
digest come from one rank only. So rank 0 hears a few entries from each rank, and never one for each tensor.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import xxhash

from ...models.spec import Shape
from ...parallel_state.layout import even_parts
from ..job.team import Team
from .boxes import Box, box_at, shape_of
from .index import MOST_CHUNKS, Chunk, Index, Stack

LEAST_VALUES = 2**21  # Replicas cut a box no finer, or each of them would read crumbs from every other's shard.

Holdings = Mapping[str, tuple[Shape, Box]]  # It has each key's full shape, and the box of it that a rank holds.
Offer = list[list]  # An entry is a digest, a box's offset and its size. Lists travel between ranks as they are.
KeySets = dict[str, tuple[list[str], Shape]]  # It has the keys behind each digest, and their full shape.


class Part(NamedTuple):
    key: str
    box: Box


@dataclass(frozen=True)
class Share:
    parts: list[Part]  # This rank writes them, in this order.
    index: Index | None  # Only rank 0 has it.


def divide(holdings: Holdings, team: Team) -> Share:
    """All ranks call it together."""
    offer, own_sets = offer_of(holdings)
    offers = team.gather(lambda: offer)
    asked = team.scatter(lambda: digests_to_ask(offers))
    answers = team.gather(lambda: {digest: own_sets[digest] for digest in asked})
    key_sets = {digest: keys for answer in answers for digest, keys in answer.items()}
    index, by_rank = team.each(lambda: share_out(offers, key_sets) if team.rank == 0 else (None, []))
    keys = team.lead(lambda: [list(stack.keys) for stack in index.stacks] if index else [])
    return Share(parts_of(team.scatter(lambda: by_rank), keys), index)


def offer_of(holdings: Holdings) -> tuple[Offer, KeySets]:
    alike = defaultdict(list)
    for key, (shape, box) in sorted(holdings.items()):
        alike[shape, box].append(key)
    offer, key_sets = [], {}
    for (shape, box), keys in alike.items():
        if all(box) or not all(shape):  # A tensor without values is listed, too.
            digest = xxhash.xxh3_128_hexdigest(repr((keys, shape)).encode())
            key_sets[digest] = keys, shape
            offer.append([digest, [span.start for span in box], list(shape_of(box))])
    return offer, key_sets


def digests_to_ask(offers: Sequence[Offer]) -> list[list[str]]:
    """Returns, for each rank, the digests that it is the first to offer."""
    known: set[str] = set()
    asked = []
    for offer in offers:
        asked.append([digest for digest, _, _ in offer if digest not in known])
        known.update(asked[-1])
    return asked


def share_out(offers: Sequence[Offer], key_sets: KeySets) -> tuple[Index, list[list[list]]]:
    """Returns the index, and for each rank the stack, offset and size of each of its chunks."""
    stacks, stacks_of = _stacks(key_sets)
    holders: list[dict[Box, list[int]]] = [defaultdict(list) for _ in stacks]
    for rank, offer in enumerate(offers):
        for digest, offset, size in offer:
            box = box_at(offset, size)
            for number in stacks_of[digest] if all(box) else ():
                holders[number][box].append(rank)
    chunks, loads = [], [0] * len(offers)
    by_rank: list[list[list]] = [[] for _ in offers]
    for number, (stack, boxes) in enumerate(zip(stacks, holders, strict=True)):
        for box, ranks in boxes.items():
            for rank, part in zip(sorted(ranks, key=loads.__getitem__), _cut(stack, box, len(ranks)), strict=False):
                chunks.append(Chunk(number, rank, part))
                by_rank[rank].append([number, [span.start for span in part], list(shape_of(part))])
                loads[rank] += math.prod(shape_of(part))
    if len(chunks) > MOST_CHUNKS:
        raise ValueError(f"a checkpoint would have {len(chunks):,} chunks, over the limit of {MOST_CHUNKS:,}")
    index = Index.of(stacks, chunks)
    for number, stack in enumerate(stacks):
        if not index.is_tiled(number):
            raise ValueError(f"the ranks' pieces of {stack.keys[0]} do not make up the whole tensor")
    return index, by_rank


def parts_of(chunks: Sequence[list], keys: Sequence[Sequence[str]]) -> list[Part]:
    parts = []
    for stack, (first, *offset), (count, *size) in chunks:
        box = box_at(offset, size)
        parts += [Part(key, box) for key in keys[int(stack)][first : first + count]]
    return parts


def _stacks(key_sets: KeySets) -> tuple[list[Stack], dict[str, list[int]]]:
    """Keys that every rank holds either all alike or not at all form a stack. Returns each digest's stacks too."""
    digests_of = defaultdict(list)
    for digest, (keys, _) in key_sets.items():
        for key in keys:
            digests_of[key].append(digest)
    alike = defaultdict(list)
    for key, digests in sorted(digests_of.items()):
        alike[tuple(digests)].append(key)
    stacks, stacks_of = [], defaultdict(list)
    for digests, keys in alike.items():
        if len(shapes := {key_sets[digest][1] for digest in digests}) > 1:
            raise ValueError(f"the ranks disagree about the shape of {keys[0]}")
        for digest in digests:
            stacks_of[digest].append(len(stacks))
        stacks.append(Stack(keys, shapes.pop()))
    return stacks, stacks_of


def _cut(stack: Stack, box: Box, holders: int) -> list[Box]:
    """Ranks that hold the same box share its tensors. Where those are too few, they share each tensor's rows."""
    tensors = range(len(stack.keys))
    holders = min(holders, -(-len(tensors) * math.prod(shape_of(box)) // LEAST_VALUES))
    if len(tensors) % holders == 0 or len(box[0]) <= len(tensors):
        parts = [(part, *box) for part in even_parts(tensors, min(holders, len(tensors)))]
    else:
        parts = [(tensors, part, *box[1:]) for part in even_parts(box[0], min(holders, len(box[0])))]
    return sorted(parts, key=lambda part: -math.prod(shape_of(part)))
