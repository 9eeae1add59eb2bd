"""Parameter groups: weights, chosen by name, that have a rate or a decay of their own."""

import difflib
from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase

from pydantic import Field, NonNegativeFloat

from ...models.settings import Settings
from ...models.spec import HEAD

MOST_GROUPS = 1000


class ParameterGroup(Settings):
    match: str = Field(min_length=1, max_length=1000)
    """A pattern for a weight's whole name, with `*`, `?` and `[0-3]` as in a shell."""
    lr_scale: NonNegativeFloat = 1
    """It multiplies the rate."""
    weight_decay: NonNegativeFloat | None = None
    """It holds for vectors too. Default: the decay that each weight has without a group."""


def group_of(name: str, groups: Sequence[ParameterGroup]) -> ParameterGroup | None:
    return next((group for group in groups if fnmatchcase(name, group.match)), None)


def idle_groups(groups: Sequence[ParameterGroup], names: Collection[str]) -> Iterator[str]:
    """Yields a message for each group that gets none of the weights that learn."""
    used = {id(group_of(name, groups)) for name in names}
    for group in (group for group in groups if id(group) not in used):
        pattern = group.match[:200]
        if any(fnmatchcase(name, group.match) for name in names):
            cause = "matches only weights that earlier groups have taken; put it before those"
        elif any(fnmatchcase(name, f"*{group.match}*") for name in names):
            cause = f"matches no weight's whole name; write '*{pattern.strip('*')}*'"
        elif fnmatchcase(HEAD, f"*{group.match}*"):
            cause = "matches no weight that learns: the head is tied to the embedding, or frozen; remove the group"
        else:
            nearest = difflib.get_close_matches(pattern.strip("*"), names, 1, 0)[0]
            cause = f"matches no weight that learns; it is a shell pattern, for names such as {nearest}"
        yield f"optimizer.groups: {pattern!r} {cause}"
