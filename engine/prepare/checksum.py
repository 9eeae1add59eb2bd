"""`ithaca checksum` gives token files the checksums that `ithaca prepare` writes, or checks them against those."""

import os
from collections.abc import Iterator

from ...parallel_state.errors import Refusal
from ..data.chat.table import ChatTable
from ..data.checksums import CHECKSUMS, Checksums
from ..data.files import find_files, prefixes_in
from ..data.indexed import IndexedShard
from ..data.prepared import read_record
from ..storage.locations import in_bucket, locate
from .output import write_unless_there


def checksum(sources: list[str]) -> Iterator[str]:
    """Yields a line for each pair of files, when it is done."""
    shards = []
    for source in sources:
        if not (prefixes := prefixes_in(find_files(source, "SOURCE"))):
            raise Refusal(f"{source} has no .bin and .idx files. Raw files need no checksums: leave them out.")
        shards += map(IndexedShard, prefixes)
    for shard in shards:
        folder = os.path.dirname(shard.prefix) or "."
        if not (shard.checksums or in_bucket(folder) or os.access(folder, os.W_OK)):
            raise Refusal(
                f"Cannot write in {folder}. Link to its files from a folder of your own (`ln -s`), and name that "
                "here and in data.train: a moved source keeps its position."
            )
    for shard in shards:
        if shard.checksums:
            shard.verify_whole()
            _verify_table(shard)
            yield f"{shard.prefix}: matches its checksums"
        else:
            shard.check_with(Checksums.computed(shard.prefix, content := shard.compute_checksums()))
            _verify_table(shard)
            write_unless_there(locate(shard.prefix + CHECKSUMS), content)
            yield f"{shard.prefix}: wrote {shard.prefix}{CHECKSUMS}"


def _verify_table(shard: IndexedShard) -> None:
    if (record := read_record(shard.prefix)) and record.conversations:
        ChatTable(shard, record.conversations).verify_whole()
