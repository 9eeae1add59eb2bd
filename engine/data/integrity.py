"""Checks that token files are those that a checkpoint was trained on, as far as start-up can afford to."""

import os
from collections.abc import Sequence

import xxhash
from pydantic import BaseModel

from ...parallel_state.errors import Refusal
from .checksums import CHECKSUMS, Checksums
from .indexed import IndexedShard

START_UP_BYTES = 2**31  # A rank reads at most this much of files without checksums, and again of files with them.


class Version(BaseModel):
    """Tells apart two states of a large source, whose fingerprint only samples it. A checkpoint stores it."""

    checksum: str | None = None
    """It covers every byte, and is None unless all files have checksums."""
    times: str | None = None
    """It is a digest of when the files were last written."""

    @classmethod
    def of(cls, shards: Sequence[IndexedShard]) -> "Version":
        totals = [shard.checksums.total for shard in shards if shard.checksums]
        checksum = _digest(totals) if len(totals) == len(shards) else None
        return cls(checksum=checksum, times=_digest([shard.changed for shard in shards]))

    @classmethod
    def of_blend(cls, versions: Sequence["Version | None"]) -> "Version | None":
        if not (parts := [version for version in versions if version]):
            return None
        checksums = [part.checksum for part in parts]
        checksum = _digest(checksums) if all(checksums) else None
        return cls(checksum=checksum, times=_digest([part.times for part in parts]))


def differ(earlier: Version | None, now: Version | None) -> bool:
    """Tells whether the content is known to differ, which takes a checksum on both sides."""
    return bool(earlier and now and earlier.checksum and now.checksum and earlier.checksum != now.checksum)


def check_unchanged(source: str, earlier: Version | None, now: Version | None) -> list[str]:
    """Returns lines on what a resume cannot verify of a matched source, or refuses if checksums could tell."""
    if not now or (earlier and ((earlier.checksum and now.checksum) or earlier.times == now.times)):
        return []
    compared = "Its size and some places are as they were; whether the rest is, is not known"
    if not earlier:
        return [f"{source}: the checkpoint has no checksum of it. {compared}"]
    doubt = f"{source} was copied or written since the checkpoint. {compared}"
    if earlier.checksum:
        raise Refusal(f"{doubt}. Copy its {CHECKSUMS} files too, or run `ithaca checksum` on it, and start again.")
    return [f"warning: {doubt}"]


def version_to_store(earlier: Version | None, now: Version | None) -> Version | None:
    """A checksum that cannot be compared today is kept for a start that can."""
    return earlier if earlier and earlier.checksum and now and not now.checksum else now


class StartUpReader:
    """Reads files whole while a budget lasts. It goes in the order of the config, so all ranks choose alike."""

    def __init__(self) -> None:
        self._to_compute = self._to_verify = START_UP_BYTES

    def cover(self, source: str, shards: Sequence[IndexedShard]) -> list[str]:
        """Gives checksums to the shards that have none, or returns a line that says that it could not."""
        for shard in shards:
            is_newer = shard.checksums and shard.changed > os.stat(shard.prefix + CHECKSUMS).st_mtime_ns
            if is_newer and shard.stored_bytes <= self._to_verify:  # This fails now, and not days into the run.
                self._to_verify -= shard.stored_bytes
                shard.verify_whole()
        bare = [shard for shard in shards if not shard.checksums]
        if (size := sum(shard.stored_bytes for shard in bare)) > self._to_compute:
            return [
                f"warning: {source}: {size:,} bytes have no checksums, too many to read at each start, so a change "
                f"to their tokens may go unnoticed. Run `ithaca checksum {source}` once."
            ]
        self._to_compute -= size
        for shard in bare:
            shard.check_with(Checksums.computed(shard.prefix, shard.compute_checksums()))
        return []


def _digest(values: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(values).encode())
