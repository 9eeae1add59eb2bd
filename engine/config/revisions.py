"""A run keeps one commit of each hub repository. It is part of the name in its config: `org/model@COMMIT`."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ...models.hub import HubId, unpinned
from ...parallel_state.errors import Refusal
from ..storage.checkpoints import newest_first
from ..storage.locations import locate
from .stored import stored_config, value_at

# The keys that may name a repository, each with the value that names none.
_HUB_KEYS = {"model.hf": None, "data.tokenizer": "bytes", "data.chat.template": "plain"}
_KEYS_OF_WEIGHTS = ("model.init", "run.dir", "checkpoint.dir", "eval.weights")  # The later one's commits win.


def hub_sources(values: Any) -> Iterator[tuple[str, str]]:
    """Yields each key that names a repository in a config's values, with that name."""
    for key, word in _HUB_KEYS.items():
        if isinstance(source := value_at(values, key), str) and source != word and HubId.parse(source):
            yield key, source


def commits_in(values: Any) -> dict[str, str]:
    """Returns the names that have a commit, by the name without it."""
    return {unpinned(source): source for _, source in hub_sources(values) if unpinned(source) != source}


def keep_commits(layers: list[dict[str, Any]]) -> None:
    """Gives each name in a config's layers the commit that it had in the checkpoint that the config goes on from."""
    bare = [(layer, key, name) for layer in layers for key, name in hub_sources(layer) if unpinned(name) == name]
    commits: dict[str, str] = {}
    for key in _KEYS_OF_WEIGHTS if bare else ():
        if named := [path for layer in layers if isinstance(path := value_at(layer, key), str)]:
            with suppress(Refusal):  # The loader goes on to say what is wrong with an address.
                checkpoints = locate(named[-1]), *newest_first(locate(named[-1]))  # It may be a checkpoint or a run.
                commits |= commits_in(next(filter(None, map(stored_config, checkpoints)), None))
    for layer, key, name in bare:
        section, _, last = key.rpartition(".")
        value_at(layer, section)[last] = commits.get(name, name)
