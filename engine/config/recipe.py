"""A recipe is a config with `stages`. Each stage is an ordinary run, which starts from the one before."""

from dataclasses import dataclass, field
from typing import Any

from ...models.spec import EMBEDDING, HEAD
from ...parallel_state.errors import Refusal
from ..storage.checkpoints import newest_first, resumed_from
from .keys import shown
from .schema import Config
from .stored import stored_batches


@dataclass
class Recipe:
    dir: str  # Each stage has a folder in it.
    stages: dict[str, Config] = field(default_factory=dict)
    chosen: list[str] = field(default_factory=list)  # They are those of `run.stage`, or else all.
    notes: list[str] = field(default_factory=list)
    checkpoint_dir: str | None = None  # Each stage has a folder in this too.

    def add(self, name: str, config: Config, says_what_to_keep: bool, has_own_warmup: bool) -> None:
        """Appends a stage, and gives it the defaults that depend on the one before."""
        if config.train.tokens and (saved := resumed_from(config.checkpoint_dir, config.checkpoint.rollback_to)):
            config.recount_steps(stored_batches(saved))
        if self.stages:
            earlier, before = [*self.stages.items()][-1]
            if not before.checkpoint.every:
                raise Refusal(
                    f"it starts from the last checkpoint of the stage {earlier}, whose checkpoint.every=0 turns all "
                    f"saving off. To save only at its end, give it checkpoint.every={before.train.steps}."
                )
            if not says_what_to_keep:
                config.model.init_keep = ["optimizer", "data"]
                if _optimizer_state(config) != _optimizer_state(before):
                    config.model.init_keep = ["data"]
                    self.notes.append(
                        f"stage {name}: its optimizer starts afresh, since that of {earlier} does not fit"
                    )
            last_rate, warmup = before.timetable().rate(before.train.steps), config.optimizer.warmup_steps
            goes_on = "optimizer" in config.model.init_keep and config.optimizer.lr <= last_rate
            if warmup and goes_on and not has_own_warmup and not newest_first(config.checkpoint_dir):
                self.notes.append(
                    f"warning: stage {name} warms up again, until its step {warmup:,}, although {earlier} ends at "
                    f"a rate of {last_rate:.3g}. To start at its peak, give it optimizer.warmup_steps=0."
                )
        self.stages[name] = config

    def choose(self, names: list[str], origin: str | None) -> None:
        known = list(self.stages)
        self.chosen = names or known
        first = known.index(self.chosen[0]) if self.chosen[0] in known else len(known)
        if self.chosen != known[first : first + len(self.chosen)]:
            raise Refusal(
                f"{origin}: run.stage={shown(names)} must be one of the stages, or several in a row: "
                f"[{', '.join(known)}]"
            )
        for name in self.chosen[:-1]:
            config = self.stages[name]
            config._hands_over = not config.run.stop_at_step or config.run.stop_at_step > config.train.steps

    def chosen_from(self, name: str) -> list[str]:
        return self.chosen[self.chosen.index(name) :]

    def title(self, name: str) -> str:
        return f"Stage {list(self.stages).index(name) + 1} of {len(self.stages)}: {name}"


def _optimizer_state(config: Config) -> tuple[str, dict[str, Any]]:
    """The embedding and the head are left out, since their state grows with added tokens."""
    params = {name: param for name, param in config.trained_params().items() if name not in (EMBEDDING, HEAD)}
    return config.optimizer.name, {name: config.optimizer.state_shapes(param) for name, param in params.items()}
