"""Checks that token files are those that a checkpoint was trained on, as far as start-up can afford to."""

from collections.abc import Mapping, Sequence

import xxhash
from pydantic import BaseModel

from ...parallel_state.errors import Refusal
from ..storage.locations import in_bucket
from .checksums import CHECKSUMS, Checksums
from .division import Division
from .indexed import IndexedShard

START_UP_BYTES = 2**31  # A start reads at most this much of files without checksums, and again of files with them.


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

    def __init__(self, division: Division) -> None:
        self._division = division
        self._to_compute = self._to_verify = START_UP_BYTES

    def cover(self, sources: Mapping[str, Sequence[IndexedShard]]) -> dict[str, list[str]]:
        """Gives checksums to the shards that have none. Returns a line for each source for which it could not."""
        newer, to_cover, notes = [], [], {source: [] for source in sources}
        for source, shards in sources.items():
            for shard in filter(_is_newer_than_its_checksums, shards):
                if shard.stored_bytes <= self._to_verify:  # This fails now, and not days into the run.
                    self._to_verify -= shard.stored_bytes
                    newer.append(shard)
            bare = [shard for shard in shards if not shard.checksums]
            if (size := sum(shard.stored_bytes for shard in bare)) <= self._to_compute:
                self._to_compute -= size
                to_cover += bare
            else:
                notes[source].append(
                    f"warning: {source}: {size:,} bytes have no checksums, too many to read at each start, so a "
                    f"change to their tokens may go unnoticed. Run `ithaca checksum {source}` once."
                )
        division, tick = self._division, self._division.tick
        division.map(lambda shard: shard.verify_whole(tick), newer)
        # These results are too large to gather from thousands of ranks, and the budget bounds the work.
        computed = division.lead(lambda: division.alone(lambda shard: shard.compute_checksums(tick), to_cover))
        for shard, content in zip(to_cover, computed, strict=True):
            shard.check_with(Checksums.computed(shard.prefix, content))
        return notes


def _is_newer_than_its_checksums(shard: IndexedShard) -> bool:
    """In a bucket, the times only tell the order of the uploads."""
    file = shard.checksums and shard.checksums.file
    return bool(file and not in_bucket(file.path) and shard.changed > file.stamp.changed_ns)


def _digest(values: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(values).encode())
