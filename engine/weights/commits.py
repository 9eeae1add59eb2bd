"""Fixes the commit of each hub repository that a new run names, the same on all ranks."""

from functools import reduce

from ...models.hub import pinned
from ...parallel_state.errors import Refusal
from ..config.revisions import commits_in, hub_sources
from ..config.schema import Config
from ..job.team import Team


def pin_revisions(config: Config, team: Team) -> Config:
    """Rank 0 decides, since the caches of several nodes may hold different commits."""
    if not any(hub_sources(config.model_dump())):
        return config
    architecture = config.model.model_dump(mode="json", include=set(config.model.family_keys))
    commits, first = team.lead(lambda: [_find_commits(config), architecture])
    config = with_commits(config, commits)

    def check_architecture() -> None:
        if architecture != first:
            raise Refusal(
                f"ranks 0 and {team.rank} have read different architectures, as from caches that hold different "
                f"commits of the model. Name one: model.hf={config.model.hf}."
            )

    team.each(check_architecture)
    return config


def with_commits(config: Config, commits: dict[str, str]) -> Config:
    config = config.model_copy(deep=True)
    for key, source in hub_sources(config.model_dump()):
        *sections, name = key.split(".")
        setattr(reduce(getattr, sections, config), name, commits.get(source, source))
    return config


def _find_commits(config: Config) -> dict[str, str]:
    """The hub is asked only about a repository whose files the run reads."""
    values = config.model_dump()
    read = {"data.chat.template", config.tokenizer and config.tokenizer.key}
    read |= {"model.hf"} if config.model.init == "pretrained" else set()
    commits = commits_in(values)
    for key, source in hub_sources(values):
        if commits.get(source, source) == source:
            commits[source] = pinned(source, ask_hub=key in read)
    return commits
