"""What a run carries on from a checkpoint beside the weights: its place in the data, optimizer, guard and monitor."""

import math
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, NonNegativeInt, PositiveInt, ValidationError

from ...parallel_state.errors import Refusal
from ..checkpoint import Checkpoint
from ..config.difference import changed_line, differences
from ..config.optimizer import OptimizerConfig
from ..config.schema import Config
from ..config.start_checks import check_init_is_chosen, check_profile
from ..config.stored import value_at
from ..config.timetable import Timetable
from ..config.train import TrainConfig
from ..data import Samples, open_samples, open_validation
from ..evaluation.validation import Validation
from ..job.team import Team
from ..optim.galore import GaLore
from ..optim.schedules import SCHEDULES
from ..runtime.trainer import Trainer
from ..watch.divergence import LossMonitor, check_not_diverging, divergence_warnings
from ..weights.model_record import ModelRecord, record_model
from ..weights.source import ResumeSource
from .guard import Guard
from .run_folder import check_start

JUMP = 1.1  # A rate that changes by a larger factor at a resume is shown.
# With another value of one of these, the same weights have another loss.
_LOSS_KEYS = ("model.", "data.train", "data.chat", "data.document_mask", "train.global_batch", "train.batch_schedule")


class SavedState(BaseModel):
    """What a checkpoint stores beside its tensors, step and config."""

    dtype: str
    updates: NonNegativeInt  # The optimizer's count lacks the skipped steps, and may include earlier stages.
    from_scratch: bool = False  # That count began with random weights.
    recent_norms: list[float]
    skipped_in_a_row: NonNegativeInt
    data: dict[str, Any]
    batches: list[tuple[PositiveInt, PositiveInt]] = []  # They are `Timetable.marks_until` this step.
    model: dict[str, Any] | None = None  # It is a `ModelRecord`.
    monitor: LossMonitor | None = None
    expert_loads: dict[str, list[NonNegativeInt]] = {}  # By layer, they are those of the last update.
    base: str | None = None  # A run with adapters stores this fingerprint of its frozen weights.
    base_checksum: str | None = None  # It covers all their values.
    base_step: NonNegativeInt | None = None  # It is their step, if they are a checkpoint's.

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "SavedState":
        try:
            return cls.model_validate(checkpoint.state)
        except ValidationError as error:
            key = error.errors()[0]["loc"][0]
            raise Refusal(f"{checkpoint.path} has no valid `{key}` in its state; choose another checkpoint.") from None


class Start:
    """How training begins: afresh, as a new stage, or as a resume. `ithaca submit` makes one too, without ranks."""

    def __init__(self, source: ResumeSource) -> None:
        self.source, self._config, self._checkpoint = source, source.config, source.checkpoint
        self.resumed = source.checkpoint if source.resumes else None  # It is the run's own checkpoint.
        self.done_steps = self.resumed.step if self.resumed else 0
        self.timetable = self._config.recount_steps(_batches_until(self.resumed) if self.resumed else ())
        train, optimizer = self._config.train, self._config.optimizer
        in_tokens = train.tokens or train.batch_schedule or optimizer.warmup_tokens
        self.timetable.counts_steps = bool(self.resumed and not in_tokens and _had_unknown_batches(self.resumed))

    def samples(self, team: Team | None = None) -> Samples:
        """Opens the training data where it stood. The checks that an evaluation does without are made here too."""
        config = self._config
        if self._checkpoint and not self.resumed:
            check_not_diverging(self._checkpoint.state, self._checkpoint.path, config.model.init)
        if self._checkpoint and self._carried("optimizer"):
            _check_optimizer(config.optimizer, self._checkpoint)
        earlier = self._carried("data")
        is_new_stage = bool(earlier) and not self.resumed
        samples = open_samples(config, earlier.data if earlier else None, new_stage=is_new_stage, team=team)
        if not self.resumed and (samples.sources.has_conversations or config.lora.rank):
            check_init_is_chosen(config.model, "tune")
        return samples

    def open(self, team: Team, world_size: int, note: Callable[[str], None]) -> tuple[Samples, Validation, ModelRecord]:
        """Opens the data, and makes every check of a start that needs no model. All ranks call it together."""
        config, samples = self._config, self.samples(team)
        team.lead(lambda: check_start(config, self.resumed and self.resumed.config, self.done_steps))
        check_profile(config.profile, config.train.steps, self.done_steps, world_size, note)
        validation = Validation(
            config.eval, config.train, open_validation(config, samples.sources), config.data.seq_len
        )
        return samples, validation, record_model(config, samples, team)

    def restore(self, trainer: Trainer) -> None:
        self.source.load_weights(trainer)
        if state := self._carried("optimizer"):
            self.source.load_optimizer_state(trainer.optimizer.pieces())
            trainer.optimizer.updates = state.updates
            trainer.set_origin(state.from_scratch)
            trainer.balancer.restore(state.expert_loads)

    def guard(self) -> Guard:
        if state := self._carried("guard"):
            return Guard(self._config.optimizer, state.recent_norms, state.skipped_in_a_row)
        return Guard(self._config.optimizer)

    def monitor(self) -> LossMonitor:
        if (state := self._carried("monitor")) and state.monitor:
            other_data = any(key.startswith(_LOSS_KEYS) for key, _, _ in self._differences())
            return state.monitor.for_other_data() if other_data else state.monitor
        model = self._config.model
        is_trained = bool(self.resumed) or model.init != "random"
        return LossMonitor(sound_step=0, uniform_loss=math.log(model.vocab_size), starts_trained=is_trained)

    def needed_checkpoints(self) -> list[str]:
        """Lists the checkpoints that a later start reads again: a stage's until it has saved, and adapters' always."""
        adapts = self._config.lora.rank
        named = [self._config.model.init] if adapts or not self.resumed else []
        base = adapts and self.source.base.checkpoint
        return [*named, str(base.path)] if base else named

    def notes(self, samples: Samples, validation: Validation) -> list[str]:
        """Returns what the run says of its data, its config and its schedule before the first step."""
        steps, warm_up = self._config.train.steps, self._config.optimizer.warmup_steps
        planned = self.timetable.samples_after(steps)
        notes = [*dict.fromkeys([*samples.describe(planned), *validation.describe()]), *self.changes()]
        if warm_up > steps:
            unit = "tokens" if self._config.optimizer.warmup_tokens else "steps"
            notes.append(
                f"warning: the warm-up of {warm_up:,} steps is longer than the run's {steps:,}, so the rate reaches "
                f"only {steps / warm_up:.1%} of optimizer.lr and never decays; lower optimizer.warmup_{unit}"
            )
        last_start = self.timetable.tokens_after(steps - 1)
        if late := [start for start in self._config.train.batch_schedule or () if start > last_start]:
            notes.append(f"warning: the run ends before train.batch_schedule's entry at {late[0]:,} tokens")
        return notes

    def changes(self) -> list[str]:
        """Tells how the config differs from that of the checkpoint that it resumes, and what is amiss with that."""
        if not (checkpoint := self._checkpoint):
            return []
        warnings = divergence_warnings(checkpoint.state, checkpoint.path)
        if not self.resumed:
            return warnings
        if jump := _rate_jump(self._config, self.timetable, checkpoint):
            warnings.append(jump)
        return [
            changed_line(key, old, new)
            for key, old, new in self._differences()
            if key not in ("run.share_gpus", "run.named_after")  # These describe the machine and the command.
        ] + warnings

    def _differences(self) -> list[tuple[str, Any, Any]]:
        stored = self._checkpoint.config if self._checkpoint else {}
        return list(differences(stored, self._config.model_dump(mode="json")))

    def _carried(self, name: str) -> SavedState | None:
        """Returns the stored state, if `model.init_keep` has this name. A resume carries everything on."""
        carried = self.resumed or name in self._config.model.init_keep
        return SavedState.of(self._checkpoint) if self._checkpoint and carried else None


def _check_optimizer(optimizer: OptimizerConfig, checkpoint: Checkpoint) -> None:
    stored = {"name": "adamw"} | checkpoint.config.get("optimizer", {})
    way_out = "Set it back, or start a new stage from its weights alone, with model.init and another run.dir."
    if optimizer.name != stored["name"]:
        raise Refusal(
            f"optimizer.name is {optimizer.name}, but {checkpoint.path} has the state of {stored['name']}. {way_out}"
        )
    if isinstance(optimizer, GaLore) and optimizer.rank != stored.get("rank"):
        had = f"{checkpoint.path} has the state of rank {stored.get('rank')}"
        raise Refusal(f"optimizer.rank is {optimizer.rank}, but {had}. {way_out}")


def _batches_until(checkpoint: Checkpoint) -> list[tuple[int, int]]:
    """A checkpoint of format 1 knows only the sum of its batches."""
    state = SavedState.of(checkpoint)
    return state.batches or [(checkpoint.step, samples) for samples in [state.data.get("consumed")] if samples]


def _had_unknown_batches(checkpoint: Checkpoint) -> bool:
    state, batch = SavedState.of(checkpoint), value_at(checkpoint.config, "train.global_batch")
    return not state.batches and state.data.get("consumed") != checkpoint.step * (batch or 0)


def _rate_jump(config: Config, timetable: Timetable, checkpoint: Checkpoint) -> str | None:
    """Returns a warning, if the rate leaves the schedule that the checkpoint was on."""
    stored, step = checkpoint.config, checkpoint.step
    try:
        old, train = OptimizerConfig.model_validate(stored["optimizer"]), TrainConfig.model_validate(stored["train"])
        earlier = Timetable(train, old, config.data.seq_len, SavedState.of(checkpoint).batches)
    except (ValueError, LookupError, TypeError):
        return None
    if step >= config.last_step:
        return None
    old_steps, new = earlier.steps, timetable.rate(step + 1)
    end = max(old_steps, earlier.warmup_steps)  # A warm-up that was cut short goes on.
    by_tokens = earlier.step_reaching(timetable.tokens_after(step + 1))
    following = [step + 1] if _had_unknown_batches(checkpoint) else [step + 1, by_tokens]
    last, *planned = (earlier.rate(min(each, end)) for each in (step, *following))
    if min(last, *planned) / JUMP <= new <= max(last, *planned) * JUMP:
        return None
    line = f"warning: the learning rate jumps from {last:.3g} at step {step} to {new:.3g} at step {step + 1}"
    warmup = "warmup_tokens" if old.warmup_tokens else "warmup_steps"
    shaping = ("lr", "schedule", warmup, "min_lr_ratio", *SCHEDULES.all()[old.schedule].model_fields)
    if keys := [key for key in shaping if getattr(old, key) != getattr(config.optimizer, key, None)]:
        line += f", with another optimizer.{' and optimizer.'.join(keys)}"
        return line + f", and {config.train.steps} steps for {old_steps}" * (old_steps != config.train.steps)
    total, old_total = timetable.tokens_after(timetable.steps), earlier.tokens_after(old_steps)
    if len(timetable.phases) > 1 and not (timetable.counts_steps or config.train.tokens):
        return f"{line}, since its steps are now {total:,} tokens. To keep the curve, give train.tokens={old_total}."
    return (
        f"{line}, since the schedule now spans {config.train.steps} steps and not {old_steps}. "
        f"To go on at the last rate, give optimizer.schedule=constant optimizer.lr={last:.3g} optimizer.warmup_steps=0."
    )
