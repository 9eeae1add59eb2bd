"""`ithaca checksum` gives token files the checksums that `ithaca prepare` writes, or checks them against those."""

import os
from collections.abc import Iterator
from pathlib import Path

from ...parallel_state.errors import Refusal
from ..data.checksums import CHECKSUMS, compute_checksums
from ..data.files import find_files, prefixes_in
from ..data.indexed import IndexedShard
from .output import write_unless_there


def checksum(sources: list[str]) -> Iterator[str]:
    """Yields a line for each pair of files, when it is done."""
    shards = []
    for source in sources:
        if not (prefixes := prefixes_in(find_files(source, "SOURCE"))):
            raise Refusal(f"{source} has no .bin and .idx files. Raw files need no checksums: leave them out.")
        shards += map(IndexedShard, prefixes)
    for shard in shards:
        if not shard.checksums and not os.access(folder := os.path.dirname(shard.prefix) or ".", os.W_OK):
            raise Refusal(
                f"Cannot write in {folder}. Link to its files from a folder of your own (`ln -s`), and name that "
                "here and in data.train: a moved source keeps its position."
            )
    for shard in shards:
        if shard.checksums:
            shard.verify_whole()
            yield f"{shard.prefix}: matches its checksums"
        else:
            write_unless_there(Path(shard.prefix + CHECKSUMS), compute_checksums(shard.prefix))
            yield f"{shard.prefix}: wrote {shard.prefix}{CHECKSUMS}"
