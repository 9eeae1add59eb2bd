"""The loss and the whole gradients of a run's first step, on its layout and on one rank."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...models.attention.kernels import choose_kernel
from ...models.batch import MicroBatch, StepBalance
from ...models.decoder import Decoder
from ...models.delta.kernels import Chunked
from ...models.execution import Execution
from ...models.ffn.experts import experts_in
from ...models.memory import MemoryOptions
from ...models.ops.compiling import backward_in_this_thread
from ...models.random_weights import draw_weights
from ...models.spec import ZEROS, Init
from ...parallel_state.collectives import all_reduce
from ...parallel_state.errors import Failure
from ...parallel_state.manager import ProcessGroupManager
from ...parallel_state.pieces import Piece
from ..config.schema import Config
from ..job.job import Job
from ..runtime.backends import needs_of
from ..runtime.batches import Batcher, SampleSource
from ..runtime.setup import Runtime
from ..runtime.sharded_model import build_stage, fill_packed
from ..runtime.trainer import Trainer
from ..weights.source import ResumeSource
from .picks import Picks, ask_for_picks, recorded_picks
from .updates import update_errors


@dataclass
class Result:
    loss: float
    grads: dict[str, Tensor]
    loss_by_id: Tensor | None = None  # Row 0 shares the loss out by input token, and row 1 by target.
    update_errors: dict[str, float] = field(default_factory=dict)
    picks: Picks = field(default_factory=dict)

    def errors(self, reference: "Result") -> dict[str, float]:
        """Returns the loss's absolute error, then each gradient's relative one."""
        errors = {"loss": abs(self.loss - reference.loss)}
        for name, expected in reference.grads.items():
            difference, size = _norm(self.grads[name] - expected), _norm(expected)
            errors[name] = difference / size if size else difference
        return errors

    def standard_error(self, reference: "Result") -> float:
        """Estimates the noise of the loss's error. It clusters by id, since a repeated token is rounded alike."""
        assert self.loss_by_id is not None and reference.loss_by_id is not None
        return _norm(self.loss_by_id - reference.loss_by_id)


def precision_of(runtime: Runtime) -> str:
    return runtime.dtype + " with FP8" * (runtime.backends.fp8 != "off")


def _one_row_at_a_time(config: Config) -> Config:
    alone = config.model_copy(deep=True)
    alone.train.micro_batch, alone.parallel.pp_interleave = 1, 1
    return alone


def on_the_layout(resume_source: ResumeSource, samples: SampleSource, runtime: Runtime, job: Job) -> Result:
    """All ranks call it together. The whole gradients end up on rank 0's host, one parameter at a time."""
    config = resume_source.config
    trainer, groups = Trainer(config, runtime, lambda: _beat(job)), runtime.groups
    resume_source.load_weights(trainer)
    _randomise_adapters(config, trainer.weight_pieces())
    batch, routes = trainer.batcher(samples, 0), bool(experts_in(config.model.spec))
    if routes:
        ask_for_picks(batch, config, groups)
        trainer.balancer.last_loads = _uneven_loads(config, job.device)
    totals = trainer.compute_gradients(batch)

    def on_rank_0(pieces: dict[str, Piece]) -> dict[str, Tensor]:
        wholes = {}
        for name, shape in ((name, each.shape) for name, each in trainer.params.items() if each.has_gradient):
            whole, held = torch.zeros(shape, device=job.device), torch.zeros(1, dtype=torch.int64, device=job.device)
            if piece := pieces.get(name):
                whole[piece.slices] = piece.data
                held += piece.data.numel()
            copies = all_reduce(held, groups.world) // whole.numel()
            all_reduce(whole, groups.world)
            if job.rank == 0:
                wholes[name] = (whole / copies).cpu()
            _beat(job)
        return wholes

    result = Result(totals.loss, on_rank_0(trainer.gradient_pieces()))
    result.picks = recorded_picks(batch, config, groups)
    if config.optimizer.name != "adamw":  # AdamW has a self-test, and no element depends on another.
        result.update_errors = update_errors(trainer, result.grads, on_rank_0)
    return result


def on_one_rank(
    resume_source: ResumeSource, samples: SampleSource, runtime: Runtime, job: Job, picks: Picks, as_the_run: bool
) -> Result:
    """Computes with no process group, FSDP, recomputation or compiler, in the run's precision or else in fp32."""
    config, groups = _one_row_at_a_time(resume_source.config), ProcessGroupManager.alone(job.device)
    model, trained = _whole_model(resume_source, config, runtime, groups, as_the_run), config.trained_shapes()
    weights = {name: weight for name, weight in model.named_weights().items() if name in trained}
    step = Batcher(config, groups)(samples, 0)
    batches, routed = step.micro_batches, max(1, sum(batch.routed_count for batch in step.micro_batches))
    count, balance = max(1, sum(batch.target_count for batch in batches)), None
    if picks:
        ask_for_picks(step, config, groups, picks)
        balance = StepBalance(torch.tensor(1 / routed, device=job.device), _uneven_loads(config, job.device))
    result = Result(0.0, {name: torch.zeros(weight.shape) for name, weight in weights.items()})
    for batch in batches:
        batch = batch.to(job.device, torch.tensor(1 / count, device=job.device), balance)
        objective = model(None, batch)
        with backward_in_this_thread():
            grads = torch.autograd.grad(objective, list(weights.values()))
        for name, grad in zip(weights, grads, strict=True):
            result.grads[name] += grad.cpu()
        del grads  # They must go before the next micro-batch makes its own.
        result.loss += batch.sums["loss"].item() / count
        _beat(job)
    if picks:
        result.picks = recorded_picks(step, config, groups)
        ask_for_picks(step, config, groups, picks)
    if precision_of(runtime) != "fp32":
        result.loss_by_id = _loss_by_id(model, batches, config.model.vocab_size, job) / count
    return result


def _whole_model(
    resume_source: ResumeSource, config: Config, runtime: Runtime, groups: ProcessGroupManager, as_the_run: bool
) -> Decoder:
    device, dtype = groups.device, runtime.execution.dtype if as_the_run else torch.float32
    execution = Execution(
        groups=groups,
        dtype=runtime.execution.dtype,
        kernel=runtime.backends.attention if as_the_run else choose_kernel("auto", needs_of(config, device, dtype)),
        delta_kernel=runtime.execution.delta_kernel if as_the_run else Chunked(),
        fp8=runtime.backends.fp8 if as_the_run else "off",
        memory=MemoryOptions(loss_tile_tokens=runtime.execution.memory.loss_tile_tokens),
    )
    model = build_stage(config, execution)
    model.to_empty(device=device)
    if model.tied and model.lm_head and model.embed_tokens:  # Leaving the meta device unties plain parameters.
        model.lm_head.weight = model.embed_tokens.weight
    trained = config.trained_shapes()
    held = model.named_weights() | model.named_routing_biases()
    pieces = {name: Piece.whole(weight.detach()) for name, weight in held.items()}
    if config.lora.rank:
        resume_source.base.fill({name: piece for name, piece in pieces.items() if name not in trained})
        fill_packed(model, runtime.execution.dtype, resume_source.base.fill)
    resume_source.fill_weights({name: pieces[name] for name in trained})
    _randomise_adapters(config, pieces)
    for weight in model.parameters():  # Routing biases stay in fp32.
        weight.data = weight.data.to(dtype)
    return model


@torch.no_grad()
def _loss_by_id(model: Decoder, batches: Sequence[MicroBatch], vocab_size: int, job: Job) -> Tensor:
    sums = torch.zeros(2, vocab_size, dtype=torch.float64)
    for batch in batches:
        losses = model(None, batch.to(job.device, batch.loss_weight), "scores").losses.cpu().double()
        sums[0].index_add_(0, batch.tokens, losses)
        sums[1].index_add_(0, batch.targets.clamp(min=0), losses)  # Without a target, the loss is 0.
        _beat(job)
    return sums


def _uneven_loads(config: Config, device: torch.device) -> dict[int, Tensor]:
    """They stand for a last step's. With even ones, `moe.aux_scope: step` would have no gradient to compare."""
    return {layer: torch.arange(each.count, device=device) + 1 for layer, each in experts_in(config.model.spec).items()}


def _randomise_adapters(config: Config, pieces: dict[str, Piece]) -> None:
    """A new adapter's second matrix is 0, which would leave its first one no gradient to compare."""
    if config.lora.rank:
        params = {
            name: each._replace(init=Init()) for name, each in config.trained_params().items() if each.init == ZEROS
        }
        draw_weights({name: pieces[name] for name in params if name in pieces}, params, config.model, config.train.seed)


def _beat(job: Job) -> None:
    job.beat()
    if job.stop_requested:  # There is nothing to save.
        raise Failure("interrupted before the check was done.")


def _norm(x: Tensor) -> float:
    return torch.linalg.vector_norm(x, dim=-1).double().norm().item()
