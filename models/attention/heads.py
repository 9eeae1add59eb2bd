"""Which heads a rank, or a group of heads, works on. Counts need not divide, and no head is ever padded."""

from dataclasses import dataclass
from itertools import groupby

from ...parallel_state.layout import even_parts, within


@dataclass(frozen=True)
class Heads:
    """Consecutive query heads and the KV heads that they read. Neighbouring sets may share a KV head."""

    query: range
    queries_per_kv: int

    @property
    def kv(self) -> range:
        if not self.query:
            return range(0)
        return range(self.query[0] // self.queries_per_kv, self.query[-1] // self.queries_per_kv + 1)

    def over_ranks(self, ranks: int) -> list["Heads"]:
        """With more ranks than heads, some get none."""
        return [Heads(part, self.queries_per_kv) for part in even_parts(self.query, ranks)]

    def in_groups(self, count: int, ranks: int) -> list["Heads"]:
        """Makes at most `count` groups. Each but the last has a multiple of `ranks` heads, so that no rank idles."""
        rounds = range(-(-len(self.query) // ranks))
        parts = even_parts(rounds, min(count, len(rounds)))
        return [Heads(self.query[part.start * ranks : part.stop * ranks], self.queries_per_kv) for part in parts]

    def uniform_runs(self) -> list[tuple[slice, slice]]:
        """Returns query and KV slices within which each KV head has equally many query heads, as kernels require."""
        readers = [list(heads) for _, heads in groupby(self.query, lambda head: head // self.queries_per_kv)]
        runs = [list(run) for _, run in groupby(readers, len)]
        parts = [Heads(range(run[0][0], run[-1][-1] + 1), self.queries_per_kv) for run in runs]
        return [(within(part.query, self.query), within(part.kv, self.kv)) for part in parts]


def features(heads: range, head_size: int) -> range:
    """Returns the rows of a projection that produce these heads."""
    return range(heads.start * head_size, heads.stop * head_size)


def group_count(asked: int, query_heads: int, tp: int, sp: int) -> int:
    """The count is the same on every tp rank, since each group's projection is a collective over tp."""
    return min(asked, -(-(query_heads // tp) // sp))
