"""Tells a sound run from a diverged one by its losses. Every rank sees the same figures, so all decide alike.

The loss of a step is that of the weights before it, so it is later steps that show a checkpoint to be sound. The test
for soundness is strict, since a doubt costs only one more checkpoint on disk. The test for an alarm is lenient.
"""

import math
import statistics
from itertools import pairwise
from typing import Any

from pydantic import BaseModel, NonNegativeInt, ValidationError

from ...parallel_state.errors import Refusal
from ..storage.locations import Location, locate

WINDOW, FEWEST_LOSSES = 20, 5  # Both count only steps that have targets.
FEW_STEPS = 10  # So many bad steps in a row are no longer noise.
DEAD_NORM, MEMORISED_LOSS = 1e-9, 0.01
MANY_STEPS = 100  # So many steps above the sound level are worth a warning, even without an alarm.
UNMOVED = 1e-4  # Adam moves a weight by about the rate, so until the rates add up to this, none is ruined.
RUNAWAY = 10  # A loss of so many times an untrained model's does not come back.
RECOVERY = 0.95  # A spike is recovering if its loss falls to this share within half of the allowed steps.


class LossMonitor(BaseModel):
    """Checkpoints store it, so that a divergence is also seen across resumes."""

    sound_step: NonNegativeInt  # This is the last step whose weights gave a sound loss.
    uniform_loss: float  # Guessing gives this loss, the logarithm of the vocabulary's size.
    starts_trained: bool = False  # The first loss may then be a ruined one, and is no measure of an untrained model.
    first_loss: float | None = None  # It is the highest before the weights have moved, since one batch may be easy.
    summed_rates: float = 0
    losses: list[float] = []
    ceiling: float | None = None  # It is the lowest mean loss so far plus noise, so a slow rise passes it too.
    least_noise: float | None = None  # A divergence is noisy, and must not widen its own limit.
    high_steps: NonNegativeInt = 0  # This counts consecutive steps with a loss above `_limit`.
    unsound_steps: NonNegativeInt = 0  # This counts the steps since `sound_step`.
    high_loss: float | None = None  # This was the mean loss at the last check for a recovery.
    stuck: bool = False
    is_finite: bool = True  # This tells whether the last loss was finite.
    hopeless_steps: NonNegativeInt = 0  # This counts consecutive steps with a dead gradient or a runaway loss.
    symptom: str = ""

    def observe(self, step: int, loss: float, grad_norm: float, rate: float, patience: int, shuffled: bool) -> None:
        """Takes in a step that has targets. Without shuffling, a higher loss may only mean harder data."""
        followed_a_finite_loss, self.is_finite = self.is_finite, math.isfinite(loss)
        if not self.is_finite:
            if not followed_a_finite_loss:  # A single one may be its batch's fault, and its step is skipped.
                self.hopeless_steps, self.symptom = self.hopeless_steps + 1, "the loss is not finite"
            return
        if self.summed_rates < UNMOVED and len(self.losses) < FEWEST_LOSSES:
            self.first_loss = max(self.first_loss or 0, min(loss, self.uniform_loss) if self.starts_trained else loss)
            self.summed_rates += rate
        self.losses = [*self.losses, loss][-WINDOW:]
        mean, dead = statistics.fmean(self.losses), grad_norm < DEAD_NORM and loss > MEMORISED_LOSS
        self.hopeless_steps = self.hopeless_steps + 1 if dead or loss > RUNAWAY * self._untrained_loss else 0
        most = min(self._sound_loss, self._limit(shuffled))
        if dead:
            self.symptom = f"the gradient is dead: its norm is {grad_norm:.3g}, at a loss of {loss:,.2f}"
        else:
            self.symptom = f"the loss has run away, to {loss:,.2f} where up to {most:,.2f} would be sound"
        if loss <= self._limit(shuffled):
            self.high_steps, self.high_loss, self.stuck = 0, None, False
        else:
            self.high_steps += 1
            if self.high_steps % math.ceil(max(patience, 1) / 2) == 0:
                self.stuck = self.high_loss is not None and mean > RECOVERY * self.high_loss
                self.high_loss = mean
        if len(self.losses) >= FEWEST_LOSSES:
            margin = 0.05 * (mean + 1) + 2 * self._noise
            self.ceiling = min(self.ceiling or math.inf, mean + margin)
        if len(self.losses) == WINDOW:
            self.least_noise = min(self._noise, self.least_noise or math.inf)
        self.unsound_steps += 1
        if max(loss, mean) <= most and math.isfinite(grad_norm) and not dead:
            self.sound_step, self.symptom, self.unsound_steps = step - 1, "", 0

    @property
    def in_trouble(self) -> bool:
        return self.high_steps >= FEW_STEPS or self.hopeless_steps > 0

    @property
    def doubt(self) -> str | None:
        """Returns a warning if the loss has stayed high, but not so high as to stop the run."""
        if self.unsound_steps < MANY_STEPS:
            return None
        return (
            f"the loss has not come back down since step {self.sound_step}: it is {statistics.fmean(self.losses):,.2f} "
            f"where up to {self._sound_loss:,.2f} would be sound"
        )

    def alarm(self, patience: int, at_the_end: bool) -> str | None:
        """Returns why the run must stop, if it must. At its end there is no time left to recover."""
        if not patience:
            return None
        beyond_guessing = len(self.losses) > 3 and min(self.losses[-3:]) > self._untrained_loss
        hopeless = self.hopeless_steps >= (1 if at_the_end else max(1, patience // FEW_STEPS))
        return self.symptom if self.stuck or hopeless or (at_the_end and (self.in_trouble or beyond_guessing)) else None

    def for_other_data(self) -> "LossMonitor":
        """Another blend, mask or model has another loss. A run whose loss is high keeps the old limits."""
        if self.high_steps or self.in_trouble:
            return self
        return LossMonitor(sound_step=self.sound_step, uniform_loss=self.uniform_loss, starts_trained=True)

    @property
    def _noise(self) -> float:
        """Differences between neighbours leave the trend out. A short window easily understates it."""
        squares = statistics.fmean((a - b) ** 2 for a, b in pairwise(self.losses))
        return math.sqrt(squares / 2 * WINDOW / len(self.losses))

    @property
    def _untrained_loss(self) -> float:
        return 1.5 * max(self.uniform_loss, self.first_loss or 0)

    @property
    def _sound_loss(self) -> float:
        return min(self.ceiling or math.inf, 1.5 * (self.first_loss or 0) + 2, self._untrained_loss)

    def _limit(self, shuffled: bool) -> float:
        if self.ceiling is None or not shuffled:
            return self._untrained_loss
        # A run that is ruined in its first steps has no sound mean, but it has its first loss.
        level = min(self.ceiling, (self.first_loss or 0) + 4 * (self.least_noise or self._noise))
        return min(self._untrained_loss, level + max(1, level / 2))


def stored_monitor(state: dict[str, Any]) -> LossMonitor | None:
    """Returns the monitor in a checkpoint's state. Checkpoints of earlier releases have none."""
    try:
        return LossMonitor.model_validate(state.get("monitor"))
    except ValidationError:
        return None


def check_not_diverging(state: dict[str, Any], checkpoint: Location, named: str | Location) -> None:
    """Refuses a run whose newest checkpoint was diverging. A checkpoint that the user named itself is allowed."""
    if was_diverging(state) and checkpoint != locate(named):
        raise Refusal(
            f"{checkpoint} was saved while its run diverged. `ithaca checkpoints {named}` marks the last sound one, "
            "if any: name that."
        )


def divergence_warnings(state: dict[str, Any], checkpoint: Location) -> list[str]:
    if was_diverging(state):
        return [f"warning: {checkpoint} was saved while its run diverged"]
    monitor = stored_monitor(state)
    return [f"warning: at {checkpoint}, {monitor.doubt}"] if monitor and monitor.doubt else []


def was_diverging(state: dict[str, Any]) -> bool:
    return bool((monitor := stored_monitor(state)) and monitor.in_trouble)
