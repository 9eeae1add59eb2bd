"""What a training run says before its first step."""

from ..config.schema import Config
from ..data import Samples
from ..evaluation.validation import Validation
from ..weights.source import ResumeSource


def start_notes(config: Config, resume_source: ResumeSource, samples: Samples, validation: Validation) -> list[str]:
    """What a training run says of its data and its schedule. They need no rank, so `ithaca submit` says them too."""
    steps, warm_up = config.train.steps, config.optimizer.warmup_steps
    planned = samples.first + (steps - resume_source.done_steps) * config.train.global_batch
    notes = [*dict.fromkeys([*samples.describe(planned), *validation.describe()]), *resume_source.changes()]
    if warm_up > steps:
        notes.append(
            f"warning: the warm-up of {warm_up:,} steps is longer than the run's {steps:,}, so the rate reaches only "
            f"{steps / warm_up:.1%} of optimizer.lr and never decays; lower optimizer.warmup_steps"
        )
    return notes
