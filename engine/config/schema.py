"""`Config`, which joins the sections. Their docstrings are the reference in `docs/config.md`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import (
    Field,
    SerializeAsAny,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from ...models.adapters import adapted
from ...models.ffn.experts import Balance
from ...models.loss_terms import LossTerm, ZLoss
from ...models.settings import Settings
from ...models.spec import Param, Shape
from ..storage.checkpoints import CHECKPOINTS, step_name
from ..storage.locations import Location, lies_in, locate
from .data import DataConfig
from .evaluation import EvalConfig
from .execution import KernelsConfig, MemoryConfig, ParallelConfig
from .lora import LoraConfig
from .loss import LossConfig
from .model import ModelConfig
from .moe import MoeConfig
from .optimizer import OptimizerConfig
from .run import CheckpointConfig, LogConfig, ProfileConfig, RunConfig
from .sets import with_sorted_sets
from .slurm import SlurmConfig
from .timetable import Timetable
from .train import TrainConfig, sequences_in

# Keys that set the same thing. The first, in steps or sequences, follows from any of the others.
TWINS = [
    ("train", ("steps", "tokens")),
    ("train", ("global_batch", "global_batch_tokens", "batch_schedule")),
    ("optimizer", ("warmup_steps", "warmup_tokens")),
]


class TokenizerSource(NamedTuple):
    name: str  # It is `bytes`, a file, a folder or a hub id.
    key: str  # A message calls it this.


class Config(Settings):
    """A whole run."""

    model: SerializeAsAny[ModelConfig]
    data: DataConfig = Field(default_factory=DataConfig)
    parallel: ParallelConfig = Field(default_factory=ParallelConfig)
    train: TrainConfig = Field(default_factory=TrainConfig)
    loss: LossConfig = Field(default_factory=LossConfig)
    moe: MoeConfig = Field(default_factory=MoeConfig)
    optimizer: SerializeAsAny[OptimizerConfig] = Field(default_factory=OptimizerConfig)
    memory: MemoryConfig = Field(default_factory=MemoryConfig)
    kernels: KernelsConfig = Field(default_factory=KernelsConfig)
    lora: LoraConfig = Field(default_factory=LoraConfig)
    eval: EvalConfig = Field(default_factory=EvalConfig)
    profile: ProfileConfig = Field(default_factory=ProfileConfig)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    log: LogConfig = Field(default_factory=LogConfig)
    slurm: SlurmConfig = Field(default_factory=SlurmConfig)
    run: RunConfig = Field(default_factory=RunConfig)

    # `inherit` finds these anew at each start, so no file holds them.
    _stored_tokenizer: str | None = None
    _inherited_record: dict[str, Any] | None = None
    _hands_over: bool = False  # It is a stage of a recipe, and the next one starts when it ends.

    @property
    def tokenizer(self) -> TokenizerSource | None:
        """Tells where the run's tokenizer is, if anything names one."""
        if self._stored_tokenizer:
            return TokenizerSource(self._stored_tokenizer, "the checkpoint's tokenizer")
        if self.data.tokenizer:
            return TokenizerSource(self.data.tokenizer, "data.tokenizer")
        return TokenizerSource(self.model.hf, "model.hf") if self.model.hf else None

    @property
    def checkpoint_dir(self) -> Location:
        return locate(self.checkpoint.dir) if self.checkpoint.dir else Path(self.run.dir, CHECKPOINTS)

    @property
    def final_checkpoint(self) -> str:
        if self.checkpoint.dir:
            return str(self.checkpoint_dir / step_name(self.train.steps))
        return os.path.join(self.run.dir, CHECKPOINTS, step_name(self.train.steps))

    @property
    def saves_in(self) -> str:
        """Names the run for whatever looks for its checkpoints. Its folder may be lost, if they lie elsewhere."""
        return self.checkpoint.dir or self.run.dir

    def holds(self, path: str | Location) -> bool:
        """Tells whether a path lies in this run's folder, or among its checkpoints."""
        return lies_in(path, self.run.dir) or lies_in(path, self.saves_in)

    @property
    def step_tokens(self) -> int:
        return self.train.global_batch * self.data.seq_len

    def timetable(self, past: Sequence[Sequence[int]] = ()) -> Timetable:
        return Timetable(self.train, self.optimizer, self.data.seq_len, past)

    def recount_steps(self, past: Sequence[Sequence[int]]) -> Timetable:
        """Sets `train.steps` and `optimizer.warmup_steps` for a run that has had these batches.

        Where they are given in tokens, the steps that those take depend on the batch sizes so far.
        """
        timetable = self.timetable(past)
        self.train.steps, self.optimizer.warmup_steps = timetable.steps, timetable.warmup_steps
        return timetable

    @property
    def last_step(self) -> int:
        """Returns the step at which this start is to end."""
        return min(self.train.steps, self.run.stop_at_step or self.train.steps)

    @property
    def loss_terms(self) -> dict[str, LossTerm]:
        """Returns what the head adds to the cross-entropy, by its name in the metrics."""
        terms = {f"loss/{name}": term for name, term in self.loss.terms.items()}
        return terms | ({"z_loss": ZLoss(weight=self.train.z_loss)} if self.train.z_loss else {})

    @property
    def balance(self) -> Balance:
        return self.moe.resolved(self.model, frozen=bool(self.lora.rank))

    def params(self) -> dict[str, Param]:
        """Returns the model's weights, with any adapters."""
        return adapted(self.model.spec.params, self.lora.adapters)

    def trained_params(self) -> dict[str, Param]:
        """Returns the weights that learn, which are what a checkpoint holds."""
        return {name: param for name, param in self.params().items() if param.storage == "trained"}

    def trained_shapes(self) -> dict[str, Shape]:
        return {name: param.shape for name, param in self.trained_params().items()}

    @model_serializer(mode="wrap")
    def _in_one_order(self, handler: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return with_sorted_sets(handler(self), self)

    @model_validator(mode="after")
    def _name_the_targets(self) -> Self:
        self.lora.name_targets(self.model)
        return self

    @model_validator(mode="after")
    def _count_in_steps(self) -> Self:
        """With a ramp, `train.global_batch` is its largest batch, for which the plan is made."""
        train, length = self.train, self.data.seq_len
        if train.global_batch_tokens:
            train.global_batch = sequences_in(train.global_batch_tokens, length, "global_batch_tokens")
        train.global_batch = max(size for _, size in self.recount_steps(past=()).phases)
        return self
