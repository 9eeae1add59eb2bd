"""Where a run starts from: its own checkpoint, an earlier run, pretrained weights, or the seed."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, NonNegativeInt, ValidationError

from ...models.random_weights import draw_weights
from ...parallel_state.errors import Refusal
from ...parallel_state.pieces import Piece
from ..checkpoint import Checkpoint, open_checkpoint
from ..checkpoint.team import Team
from ..config.difference import changed_line, differences
from ..config.schema import Config
from ..data import Samples, open_samples
from ..optim.schedule import rate_jump
from ..runtime.sharded_model import ShardedModel
from ..runtime.trainer import Trainer
from ..training.divergence import LossMonitor, check_not_diverging, divergence_warnings
from ..training.guard import Guard
from .base import Base, Opener, check_init_exists, check_init_is_chosen, holds_adapters
from .base_identity import identify_base
from .inheritance import check_shapes, follow_tokenizer
from .megatron import is_megatron_checkpoint

# With another value of one of these, the same weights have another loss.
_LOSS_KEYS = ("model.", "data.train", "data.chat", "data.document_mask", "train.global_batch")
_SET_BACK = "Set it back to resume, or choose another run.dir."
_EARLIER = "Name an earlier checkpoint, or go back to one with checkpoint.rollback_to; `ithaca checkpoints` lists them."


class Progress(BaseModel):
    """What a checkpoint stores beside its tensors, step and config. The schedule follows from the last two."""

    dtype: str
    updates: NonNegativeInt  # AdamW's count: it lacks the skipped steps, and may include earlier stages
    recent_norms: list[float]
    skipped_in_a_row: NonNegativeInt
    data: dict[str, Any]
    model: dict[str, Any] | None = None  # a `ModelRecord`
    monitor: LossMonitor | None = None
    base: str | None = None  # the fingerprint of the frozen weights, in a run with adapters
    base_checksum: str | None = None  # of all their values
    base_step: NonNegativeInt | None = None  # if those are a checkpoint's

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Progress":
        try:
            return cls.model_validate(checkpoint.state)
        except ValidationError as error:
            key = error.errors()[0]["loc"][0]
            raise Refusal(f"{checkpoint.path} has no valid `{key}` in its state; choose another checkpoint.") from None


@dataclass(frozen=True)
class ResumeSource:
    config: Config
    checkpoint: Checkpoint | None = None
    resumes: bool = False
    open_other: Opener = open_checkpoint

    @classmethod
    def find(
        cls, config: Config, own: Checkpoint | None, open_other: Opener, way_out: str = _SET_BACK
    ) -> "ResumeSource":
        """A run's `own` checkpoint comes before `model.init`. A config that does not fit it is told the `way_out`."""
        init, run_dir = config.model.init, Path(config.run.dir).resolve()
        names_a_path = config.model.init_is_a_path
        if names_a_path and Path(init).resolve().is_relative_to(run_dir):
            raise Refusal(
                f"model.init={init} lies in run.dir={config.run.dir}. A new stage needs a run.dir of its own; "
                "to go back within a run, use checkpoint.rollback_to."
            )
        if own:
            check_shapes(config, own, way_out)
            _check_adapters(config, own, way_out)
            follow_tokenizer(config, own)
            return cls(config, own, resumes=True, open_other=open_other)
        if not names_a_path:
            return cls(config)
        check_init_exists(config.model)
        if is_megatron_checkpoint(init):
            if config.model.init_keep:
                raise Refusal(f"model.init={init} is Megatron's, and gives weights alone. Remove model.init_keep.")
            return cls(config)
        earlier = open_other(init)
        check_shapes(config, earlier, "A new stage keeps the model's shape: set it back.")
        follow_tokenizer(config, earlier)
        if holds_adapters(earlier):
            _check_adapters(config, earlier, "Set it back, or start from the folder that `ithaca export` writes.")
        elif config.lora.rank and "optimizer" in config.model.init_keep:
            raise Refusal(
                f"{earlier.path} has AdamW's state for the whole model, and this stage trains adapters. "
                "Remove `optimizer` from model.init_keep."
            )
        return cls(config, earlier, open_other=open_other)

    @property
    def done_steps(self) -> int:
        return self.checkpoint.step if self.checkpoint and self.resumes else 0

    def progress(self, part: str) -> Progress | None:
        """The stored state, if this run carries that part of it on. A resume carries all."""
        carried = self.resumes or part in self.config.model.init_keep
        return Progress.of(self.checkpoint) if self.checkpoint and carried else None

    def samples(self) -> Samples:
        """Only training opens these, so the checks that an evaluation does without are made here."""
        if self.checkpoint and not self.resumes:
            check_not_diverging(self.checkpoint.state, self.checkpoint.path, self.config.model.init)
        earlier = self.progress("data")
        new_stage = bool(earlier) and not self.resumes
        samples = open_samples(self.config, earlier.data if earlier else None, new_stage=new_stage)
        if self.checkpoint and self.resumes:
            _check_budgets(self.config, self.checkpoint, samples.first * self.config.data.seq_len)
        elif samples.sources.has_conversations or self.config.lora.rank:
            check_init_is_chosen(self.config.model, "tune")
        return samples

    @cached_property
    def base(self) -> Base:
        if self.resumes:
            return Base.of(self.config, self.open_other, adapters=self.checkpoint)
        return Base.of(self.config, self.open_other, named=self.checkpoint)

    @property
    def adapters(self) -> Checkpoint | None:
        return self.checkpoint if self.checkpoint and holds_adapters(self.checkpoint) else None

    def check_base(self, team: Team) -> dict[str, Any]:
        """All ranks call it before they load the weights. It returns the base's keys of the `Progress`."""
        return identify_base(self.base, self.adapters, team) if self.config.lora.rank else {}

    def needed_checkpoints(self) -> list[str]:
        """What a later start reads again: for a stage until it has saved, and for adapters always."""
        named = [self.config.model.init] if self.config.lora.rank or not self.resumes else []
        return [*named, str(self.base.checkpoint.path)] if self.config.lora.rank and self.base.checkpoint else named

    def restore(self, trainer: Trainer) -> None:
        self.load_weights(trainer)
        if self.checkpoint and (progress := self.progress("optimizer")):
            pieces = trainer.state_pieces()
            self.checkpoint.load({key: piece for key, piece in pieces.items() if not key.startswith("weights/")})
            trainer.optimizer.updates = progress.updates

    def load_weights(self, model: ShardedModel) -> None:
        if self.config.lora.rank:
            model.fill_frozen(self._fill_from_base)
        self.fill_weights(model.weight_pieces())

    def guard(self) -> Guard:
        if recent := self.progress("guard"):
            return Guard(self.config.optimizer, recent.recent_norms, recent.skipped_in_a_row)
        return Guard(self.config.optimizer)

    def monitor(self) -> LossMonitor:
        uniform_loss = math.log(self.config.model.vocab_size)
        if not (self.checkpoint and (progress := self.progress("monitor")) and progress.monitor):
            is_trained = self.resumes or self.config.model.init != "random"
            return LossMonitor(sound_step=0, uniform_loss=uniform_loss, starts_trained=is_trained)
        changed = differences(self.checkpoint.config, self.config.model_dump(mode="json"))
        other_data = any(key.startswith(_LOSS_KEYS) for key, _, _ in changed)
        return progress.monitor.for_other_data() if other_data else progress.monitor

    def fill_weights(self, pieces: dict[str, Piece]) -> None:
        """Fills the weights that learn."""
        adapts = bool(self.config.lora.rank)
        grows = not (self.resumes or adapts) and self.base.added_rows
        if self.checkpoint and holds_adapters(self.checkpoint) == adapts and not grows:
            self.checkpoint.load({f"weights/{name}": piece for name, piece in pieces.items()})
            _check_finite(pieces, str(self.checkpoint.path), _EARLIER)
        elif adapts:
            draw_weights(pieces, self.config.model, self.config.train.seed)
        else:
            self._fill_from_base(pieces)

    def _fill_from_base(self, pieces: dict[str, Piece]) -> None:
        base = self.base
        base.fill(pieces)
        if base.checkpoint:
            _check_finite(pieces, str(base.checkpoint.path), _EARLIER)
        else:
            source = f"model.hf={base.model.hf}" if base.model.init == "pretrained" else f"model.init={base.model.init}"
            _check_finite(pieces, source, "Fetch or convert that model again, or choose another.")

    def describe(self) -> str:
        model = self.config.model
        if not self.checkpoint:
            sources = {"random": f"random, from seed {self.config.train.seed}", "pretrained": f"from {model.hf}"}
            return sources.get(model.init, f"from {model.init}")
        if self.resumes:
            return f"resumed from {self.checkpoint.path}"
        return f"a new stage from {self.checkpoint.path}, keeping its {' and '.join(['weights', *model.init_keep])}"

    def changes(self) -> list[str]:
        """How the config differs from that of the checkpoint that it resumes, and what is amiss with that."""
        if not (checkpoint := self.checkpoint):
            return []
        warnings = divergence_warnings(checkpoint.state, checkpoint.path)
        if not self.resumes:
            return warnings
        if jump := rate_jump(self.config, checkpoint.config, checkpoint.step):
            warnings.append(jump)
        changed = differences(checkpoint.config, self.config.model_dump(mode="json"))
        return [
            changed_line(key, old, new)
            for key, old, new in changed
            if key not in ("run.share_gpus", "run.named_after")  # These describe the machine and the command.
        ] + warnings


@torch.no_grad()
def _check_finite(pieces: dict[str, Piece], source: str, way_out: str) -> None:
    """A rank checks its own shards. Their extremes show any NaN or infinity, and take no memory to find."""
    extremes = {name: torch.stack(piece.data.aminmax()) for name, piece in pieces.items() if piece.data.numel()}
    if bad := [name for name, pair in extremes.items() if not pair.cpu().isfinite().all()]:
        names = ", ".join(bad[:3]) + " and others" * (len(bad) > 3)
        raise Refusal(f"{source} has weights that are not finite (NaN or infinite), in {names}. {way_out}")


def _check_budgets(config: Config, checkpoint: Checkpoint, tokens_done: int) -> None:
    """Tokens were turned into steps as if every step had had this batch size."""
    if tokens_done == checkpoint.step * config.step_tokens:
        return

    def step_at(tokens: int) -> int:
        if tokens <= tokens_done:
            return -(-tokens * checkpoint.step // tokens_done)
        return checkpoint.step - (tokens_done - tokens) // config.step_tokens

    budgets = {"train.steps": config.train.tokens, "optimizer.warmup_steps": config.optimizer.warmup_tokens}
    if in_steps := [f"{key}={step_at(tokens)}" for key, tokens in budgets.items() if tokens]:
        last_batch = checkpoint.config["train"].get("global_batch", 0)
        had_one_size = tokens_done == checkpoint.step * last_batch * config.data.seq_len
        advice = "Set the batch size back, or give" if had_one_size else "Give"
        raise Refusal(
            f"train.tokens and optimizer.warmup_tokens hold for one batch size, but {checkpoint.path} took "
            f"{tokens_done:,} tokens in {checkpoint.step:,} steps, and a step now has {config.step_tokens:,}. "
            f"{advice} the same amounts in steps: {' '.join(in_steps)}"
        )


def _check_adapters(config: Config, checkpoint: Checkpoint, way_out: str) -> None:
    stored, lora = checkpoint.config.get("lora", {}), config.lora
    pairs: dict[str, tuple[Any, Any]] = {"rank": (stored.get("rank", 0), lora.rank)}
    if lora.rank:  # another alpha or base precision would silently change what the stored adapters compute
        pairs |= {key: (stored.get(key), getattr(lora, key)) for key in ("alpha", "quantize")}
        pairs["targets"] = sorted(set(stored.get("targets", ()))), sorted(set(lora.targets))
    for key, (old, new) in pairs.items():
        if old != new:
            raise Refusal(f"lora.{key} is {new}, but {checkpoint.path} was trained with {old}. {way_out}")
