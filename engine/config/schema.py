"""The config's sections. Their docstrings are the reference in `docs/config.md`."""

import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from ...models.adapters import Adapters, adapted, linear_name
from ...models.architecture import CONTEXT_KEYS, Architecture
from ...models.ffn.experts import Balance
from ...models.loss_terms import LossTerm, ZLoss
from ...models.settings import Settings
from ...models.spec import Param, Shape
from ...parallel_state.layout import Layout
from ..storage.locations import Location, lies_in, locate
from .data import DataConfig
from .evaluation import EvalConfig
from .loss import LossConfig
from .moe import MoeConfig
from .numbers import Count, Length, PositiveCount
from .optimizer import OptimizerConfig
from .sets import with_sorted_sets
from .slurm import SlurmConfig
from .stored import CHECKPOINTS, step_name
from .timetable import Timetable
from .train import TrainConfig, sequences_in

Layers = NonNegativeInt | Literal["all"]
MINUTES = 25.0  # With the step under way and the write, saving this often puts about half an hour at risk.


def _one_of(names: Callable[[], Collection[str]]) -> AfterValidator:
    def checked(name: str) -> str:
        if name not in names():
            raise ValueError(f"{name[:100]!r} is not one of {', '.join(names())}")
        return name

    return AfterValidator(checked)


class ModelConfig(Architecture):
    """The architecture, and where its first weights come from."""

    hf: str | None = None
    """A folder, `config.json` or hub id that gives the architecture. Keys written beside or after it override it."""
    init: str = "random"
    """`random`; `pretrained`, for the weights of `hf`; or the path of a run, a checkpoint or a Megatron checkpoint."""
    init_depth_scaling: bool = False
    """Divide the deviation of the linears that write to the residual stream by √(2 × layers)."""
    init_keep: list[Literal["optimizer", "data"]] = []
    """What a new stage takes from the run in `init` besides weights: the optimizer's state, the place in the data."""
    grow_vocab: Literal["mean"] | None = None
    """`mean` lets `vocab_size` exceed that of the first weights. The new rows are the mean of the others."""
    override: list[Annotated[str, _one_of(lambda: [*Architecture.accepted_fields(), "tokenizer"])]] = []
    """Keys, or `tokenizer`, that replace what the weights were trained with. Those on the command line are added."""
    inherit: list[Annotated[str, _one_of(lambda: CONTEXT_KEYS)]] = []
    """Keys of the context that always follow the weights. Those that only `hf` or a preset's model gives are added."""

    @property
    def init_is_a_path(self) -> bool:
        return self.init not in ("random", "pretrained")


class ParallelConfig(Settings):
    """The layout. It changes speed and memory, never the result. dp is what remains of the world."""

    tp: PositiveInt = 1
    """Tensor parallelism: splits the linears and the vocabulary."""
    sp: PositiveInt = 1
    """Ulysses sequence parallelism: splits the tokens, and the heads inside attention."""
    sp_overlap: PositiveInt | Literal["auto"] = "auto"
    """Exchange the heads in this many groups, each beside the next one's work. `auto` is 2 where that is faster."""
    ring: PositiveInt = 1
    """Ring attention: splits the tokens inside attention too."""
    ring_mode: Literal["p2p", "all_gather"] = "p2p"
    """Pass K and V around the ring, or gather them all at once."""
    by_document: bool | Literal["auto"] = "auto"
    """Under sp and the ring, spread a document only over the ranks that it needs. `auto` does so if the model can."""
    pp: PositiveInt = 1
    """Pipeline parallelism: splits the layers."""
    pp_interleave: PositiveInt = 1
    """Stages on each pipeline rank. 1 runs the 1F1B schedule; more, the interleaved one, whose bubble is smaller."""
    pp_layers: list[NonNegativeInt] | None = None
    """The layers in each of the `pp × pp_interleave` stages. Default: equal work on each rank, counting the head."""
    ep: PositiveInt = 1
    """Expert parallelism: shares out the experts. It takes no ranks of its own, and must divide dp × ring × sp × tp."""
    replicas: PositiveInt = 1
    """Copies of the sharded weights. Between them only gradients travel."""

    def layout(self, world_size: int) -> Layout:
        return Layout.for_world(world_size, **self.model_dump(include={"tp", "sp", "ring", "pp", "ep", "replicas"}))


class MemoryConfig(Settings):
    """Exact ways to trade time for memory. A key left at null follows the mode."""

    mode: Literal["auto", "fastest", "lean", "smallest"] = "auto"
    """`fastest` keeps all activations; `lean` recomputes all but attention; `smallest` uses every saving."""
    recompute_layers: Layers | None = None
    """How many layers, from the first, recompute their activations in the backward pass."""
    keep_attention_layers: Layers | None = None
    """How many of those keep attention's output, and so skip its quadratic forward pass."""
    keep_inputs_every: PositiveInt | None = None
    """Of the other recomputed layers, only one in this many keeps its input. The rest run forward once more."""
    head_groups: PositiveInt | Literal["max"] | None = None
    """Recomputed layers run attention in this many groups of heads. `max` is one head a rank."""
    overlap_groups: bool | None = None
    """Exchange the next group of heads while this one computes, at the price of its buffers."""
    tile_tokens: Length | Literal[0] | None = None
    """Recomputed layers run norms, projections and the MLP on this many tokens at a time. 0 is all at once."""
    loss_tile_tokens: Length | None = None
    """The loss holds the logits of this many tokens at a time."""
    reshard: bool | None = None
    """Gather weights and reduce gradients in each micro-batch. Off, it is once a step, for 6 bytes a parameter."""
    reshard_weights_layers: Layers | None = None
    """How many layers, from the last, gather their weights for each pass. That saves 2 bytes a parameter in bf16."""
    reshard_gradients_layers: Layers | None = None
    """How many layers, from the last, reduce their gradients in each micro-batch. That saves 4 bytes a parameter."""
    offload_activations: bool | None = None
    """Recomputed layers keep what they save in pinned host memory."""
    offload_optimizer: bool | None = None
    """Keep the optimizer's state in pinned host memory."""


class KernelsConfig(Settings):
    """Which code does the arithmetic. On a GPU each choice is first tested against a plain reference."""

    attention: Literal["auto", "flash4", "flash3", "cudnn", "flash2", "torch", "cpu", "matmuls"] = "auto"
    """`auto` is the fastest that is installed and can run the model. `torch` is torch's own flash kernel."""
    linear_attention: Literal["auto", "fla", "torch"] = "auto"
    """The gated delta rule. `auto` is flash-linear-attention where it can run. `torch` runs anywhere, slowly."""
    fp8: Literal["off", "auto", "transformer_engine", "torchao", "emulated"] = "off"
    """The blocks' matmuls in FP8. `auto` prefers Transformer Engine. `emulated` rounds alike on any device, slowly."""
    adam: Literal["torch", "apex"] = "torch"
    """Whose fused AdamW. A checkpoint of either resumes with the other."""
    norm: Literal["torch", "apex"] = "torch"
    """Whose RMSNorm."""


# Stored configs list a Llama's linears as the default.
_STORED_TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def _as_typed(targets: Any) -> Any:
    """`q_proj,v_proj` without brackets arrives as one entry."""
    if not (isinstance(targets, list) and all(isinstance(entry, str) for entry in targets)):
        return targets
    return [name.strip() for entry in targets for name in entry.split(",")]


class LoraConfig(Settings):
    """Low-rank adapters on a frozen model."""

    rank: int = Field(default=0, ge=0, le=4096)
    """0 trains the whole model."""
    alpha: PositiveFloat = 16
    """An adapter's output is multiplied by `alpha / rank`."""
    targets: Annotated[list[str], BeforeValidator(_as_typed)] = Field(default=["all-linear"], min_length=1)
    """The linears of each block that get an adapter, such as `q_proj`. `all-linear` is PEFT's word for all."""
    quantize: Literal["none", "nf4"] = "none"
    """`nf4` keeps the blocks' frozen linears in 4 bits (QLoRA)."""

    @property
    def adapters(self) -> Adapters | None:
        if not self.rank:
            return None
        return Adapters(self.rank, self.alpha / self.rank, frozenset(self.targets), self.quantize == "nf4")


class ProfileConfig(Settings):
    """Traces and memory snapshots of chosen steps, in `profile/` of `run.dir`."""

    steps: list[PositiveCount] = []
    """The steps to profile. The first step after each start also compiles and warms up."""
    ranks: list[NonNegativeInt | Literal["all"]] = Field(default=[0], min_length=1)
    """The ranks to profile, or `all`."""
    memory: bool = True
    """Write a memory snapshot beside each trace."""
    details: bool = False
    """Add Python's calls and the tensors' shapes to the trace. The step slows, and the trace grows many times."""


class CheckpointConfig(Settings):
    """When to save, and what to keep."""

    dir: str | None = None
    """A folder or `s3://BUCKET/PATH` for this run's checkpoints alone. Default: `checkpoints` in `run.dir`."""
    every: Count = 500
    """Steps between checkpoints. There is always one at the end; 0 turns all saving off."""
    every_minutes: Annotated[NonNegativeFloat | None, BeforeValidator(lambda m: MINUTES if m is None else m)] = MINUTES
    """Also save when this much time has passed since the last save. 0 turns that off; null is the default."""
    keep: PositiveInt = 3
    """How many of the newest checkpoints stay, besides milestones, pinned ones and the last sound one."""
    milestone_every: PositiveCount | None = None
    """Steps between checkpoints that are kept for good."""
    milestones: list[Count] = []
    """Further steps whose checkpoints are kept for good."""
    background: bool = True
    """Write while training goes on."""
    rollback_to: str | None = None
    """Go back to this checkpoint of the run, such as `step-000500`, once. Later ones are set aside."""


class RunConfig(Settings):
    """The run's folder and its limits."""

    dir: str = Field(default="runs/default", min_length=1)
    """Default: `runs/` and the config's name. Training into a folder that has checkpoints resumes."""
    named_after: str | None = None
    """Set by Ithaca: the config that gave the default `dir` its name. Another of that name cannot take the folder."""
    stage: list[str] = Field(default=[], exclude=True)
    """Of a recipe's [stages](stages.md), take only this one, or these in a row."""
    timeout_s: float = Field(default=600, gt=0, le=10**7)
    """The job ends if a rank makes no progress for this long."""
    long_timeout_s: float = Field(default=1800, gt=0, le=10**7)
    """The allowance for starting, compiling and saving, if longer than `timeout_s`."""
    stop_at_step: PositiveCount | None = None
    """Save and leave after this step. The schedule is unchanged."""
    share_gpus: bool = False
    """Allow more ranks than GPUs, to try a layout on a small machine. They divide a GPU's memory and its time."""


class WandbConfig(Settings):
    """Weights & Biases."""

    project: str = "ithaca"
    """The project's name."""
    entity: str | None = None
    """The team or user."""
    name: str | None = None
    """Default: the name of `run.dir`."""
    mode: Literal["online", "offline"] | None = None
    """Default: wandb's own, which `WANDB_MODE` sets."""


class LogConfig(Settings):
    """Where metrics go besides `metrics.jsonl`."""

    every: PositiveInt = 10
    """Steps between plain lines, when the output is not a terminal."""
    layers_every: Count = 0
    """Steps between statistics by layer and training losses by source. With 0, only a skipped step has them."""
    tensorboard: bool = False
    """Write events under `run.dir`."""
    wandb: Annotated[
        WandbConfig | None, BeforeValidator(lambda on: {} if on is True else None if on is False else on)
    ] = None
    """`true`, or the settings below."""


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

    def follow(self, past: Sequence[Sequence[int]]) -> Timetable:
        """Counts the steps anew for a run that has had these batches: after other sizes, its tokens are other steps."""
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
        if not self.lora.rank:
            self.lora.targets = ["all-linear"] if self.lora.targets in (_STORED_TARGETS, ["all"]) else self.lora.targets
            return self
        known = {name.lower(): name for name in map(linear_name, self.model.spec.linears)}
        given = [name.lower() for name in self.lora.targets]
        given = list(known) if given in (["all"], ["all-linear"]) else given
        if unknown := [name for name in given if name not in known]:
            raise ValueError(f"lora.targets has {unknown[0][:100]!r}, which is not one of {', '.join(known.values())}")
        self.lora.targets = [known[name] for name in given]
        return self

    @model_validator(mode="after")
    def _count_in_steps(self) -> Self:
        """With a ramp, `train.global_batch` is its largest batch, for which the plan is made."""
        train, length = self.train, self.data.seq_len
        if train.global_batch_tokens:
            train.global_batch = sequences_in(train.global_batch_tokens, length, "global_batch_tokens")
        train.global_batch = max(size for _, size in self.follow(past=()).phases)
        return self
