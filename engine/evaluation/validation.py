"""Decides when training validates and on which samples, and measures their loss."""

from collections.abc import Mapping

from ..config.evaluation import EvalConfig
from ..config.train import TrainConfig
from ..data.validation import ValidationSamples
from .loss import Selection, measure_loss
from .scorer import Scorer

STEPS_WORTH, FEWEST_TOKENS = 8, 2**16  # By default, each source gives whichever of these is more.
ROUND_NUMBERS = [digit * 10**power for power in range(19) for digit in (1, 2, 5)]


class Validation:
    """Measures the same samples every time, on every layout."""

    def __init__(
        self, settings: EvalConfig, train: TrainConfig, sources: Mapping[str, ValidationSamples], seq_len: int
    ) -> None:
        self._settings, self._last_step, self._seq_len = settings, train.steps, seq_len
        limit = settings.samples or max(STEPS_WORTH * train.global_batch, FEWEST_TOKENS // seq_len)
        self._selection, self.has_data = Selection(sources, limit), bool(sources)
        # A forward pass is a third of a step's work, so this keeps validation to about a tenth of the run's.
        affordable = 3 * len(self._selection) / train.global_batch
        usual = next(number for number in ROUND_NUMBERS if number >= max(min(train.steps / 10, 1000), affordable))
        self._every = usual if settings.every is None else settings.every

    def due(self, step: int) -> bool:
        return self.has_data and self._every > 0 and (step % self._every == 0 or step == self._last_step)

    def describe(self) -> list[str]:
        selection, settings = self._selection, self._settings
        if not self.has_data:
            idle = [f"eval.{key}" for key in ("every", "samples") if getattr(settings, key)]
            return [f"warning: {key} has no effect on training without validation data; set data.valid" for key in idle]
        if not self._every:
            return ["no validation, since eval.every is 0"]
        when = f"every {self._every:,} steps and " * (self._every < self._last_step)
        return selection.notes + [
            f"validation {when}at the last step: {count:,} of the {available:,} samples of {name}"
            for name, count, available in zip(selection.names, selection.counts, selection.available, strict=True)
        ]

    def measure(self, scorer: Scorer) -> dict[str, float]:
        """Returns the losses, under their keys in the step's row of the metrics."""
        tally = measure_loss(scorer, self._selection, self._seq_len)
        by_source = {f"valid_loss/{name}": tally[i].loss for i, name in enumerate(self._selection.names)}
        return {"valid_loss": tally.loss} | by_source
