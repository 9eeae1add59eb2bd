"""Keeps bad gradients from the weights. Every rank sees the same figures, so all decide alike."""

import math
import statistics
from collections import deque
from collections.abc import Iterable

from ...parallel_state.errors import Failure
from ..config.optimizer import OptimizerConfig


class Guard:
    def __init__(self, config: OptimizerConfig, recent_norms: Iterable[float] = (), skipped_in_a_row: int = 0) -> None:
        self._config = config
        self.recent_norms = deque(recent_norms, maxlen=config.spike_window)
        self.skipped_in_a_row = skipped_in_a_row

    def skip_reason(self, loss: float, grad_norm: float) -> str | None:
        """Tells why this step must be skipped, if it must."""
        reason, factor = None, self._config.spike_factor
        if not (math.isfinite(grad_norm) and math.isfinite(loss)):
            reason = f"it is not finite (loss {loss:.4g}, gradient norm {grad_norm:.4g})"
        elif factor and len(self.recent_norms) == self._config.spike_window:
            usual = statistics.median(self.recent_norms)
            if grad_norm > factor * usual:
                reason = f"its gradient norm {grad_norm:.4g} is over {factor:g} times the recent median, {usual:.4g}"
        if not reason and grad_norm:  # A step without targets says nothing about the usual norm.
            self.recent_norms.append(grad_norm)
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if reason else 0
        return reason

    def check(self, step: int, whole_start: range = range(0)) -> None:
        """A start that ends with every step skipped fails too, unless it had only the last step left."""
        limit, skipped = self._config.max_skipped_steps, self.skipped_in_a_row
        all_skipped = step in whole_start[-1:] and skipped >= min(step, max(2, len(whole_start)))
        if skipped >= limit or all_skipped:
            why = f"optimizer.max_skipped_steps={limit}" if skipped >= limit else "all that there were"
            raise Failure(
                f"{skipped} steps in a row were skipped, up to step {step} ({why}). None of them reached the weights. "
                f"Lower optimizer.lr, or look at the data with `ithaca samples CONFIG --step {step}` and leave it out "
                "with data.skip_samples."
            )
