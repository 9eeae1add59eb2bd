"""The model: embedding, blocks, head and loss. It is built on the meta device, and may be one stage of a pipeline."""

import copy
from functools import partial
from typing import Literal, cast

import torch
from torch import Tensor, nn

from .adapters import Adapters, adapted
from .batch import NO_TARGET, MicroBatch
from .block import Block
from .embedding import VocabParallelEmbedding
from .execution import Context, Execution
from .ffn.experts import Balance
from .loss import HeadLoss, Scores, Targets
from .loss_terms import LossTerm
from .mixers.softmax import attentions
from .offload import Offloader
from .ops.rotary import Rotary
from .parameters import tp_parameter
from .segment import Segment
from .spec import EMBEDDING, FINAL_NORM, HEAD, ModelSpec

Output = Literal["loss", "scores", "logits", "stream"]


class VocabParallelHead(nn.Module):
    """The loss runs inside this module's forward pass, while its weight is gathered."""

    def __init__(self, weight: nn.Parameter, spec: ModelSpec, terms: dict[str, LossTerm], execution: Execution) -> None:
        super().__init__()
        self.weight, self._names, self._tp = weight, ["loss", *terms], execution.groups.tp
        self._loss = HeadLoss(
            vocab_size=spec.vocab_size,
            first_id=spec.table.spans(self._tp.size, self._tp.rank)[0].start,
            norm=spec.norm,
            ops=execution.ops,
            softcap=spec.logit_softcap,
            terms=list(terms.values()),
            tile_tokens=execution.memory.loss_tile_tokens,
            compile=execution.compile,
        )

    def forward(self, x: Tensor, norm: Tensor, batch: MicroBatch, output: Output) -> Tensor | Scores:
        if output == "logits":
            return self._loss.all_logits(x, norm, self.weight)
        targets = Targets(batch.targets, batch.positions, batch.loss_weight, batch.targets_by_part)
        probe = batch.layer_probe if self._tp.rank == 0 else None
        if output == "scores":
            scores = self._loss.scores(x, norm, self.weight, targets)
            if probe:
                probe.see_losses(scores.losses, batch.sources, batch.targets != NO_TARGET)
            return scores
        losses = torch.zeros_like(batch.targets, dtype=torch.float32) if probe else None
        loss = self._loss(x, norm, self.weight, targets._replace(losses=losses))
        if probe and losses is not None:
            probe.see_losses(losses, batch.sources, batch.targets != NO_TARGET)
        if self._tp.rank == 0:  # The others have the same sums.
            for name, total in zip(self._names, loss.sums, strict=True):
                batch.add_loss(name, total)
        return loss.objective


class Decoder(nn.Module):
    def __init__(
        self,
        spec: ModelSpec,
        execution: Execution,
        *,
        seq_len: int,
        adapters: Adapters | None,
        loss_terms: dict[str, LossTerm],
        balance: Balance,
        layers: range,
        first: bool,
        last: bool,
    ) -> None:
        """A pipeline stage has only `layers`; the `first` has the embedding, and the `last` the head."""
        super().__init__()
        groups, params, self.tied = execution.groups, adapted(spec.params, adapters), spec.tied
        self._head_name = EMBEDDING if spec.tied else HEAD
        ends = {
            name: tp_parameter(params[name], groups, execution.dtype)
            for name in (EMBEDDING, FINAL_NORM, self._head_name)
        }
        self.embed_tokens = (
            VocabParallelEmbedding(ends[EMBEDDING], spec.vocab_size, groups.tp, spec.padding_id, spec.embedding_scale)
            if first
            else None
        )
        self.layers = nn.ModuleDict({str(index): Block(spec, index, adapters, balance, execution) for index in layers})
        self.norm = ends[FINAL_NORM] if last else None
        self.lm_head = VocabParallelHead(ends[self._head_name], spec, loss_terms, execution) if last else None
        self._rotary = {each.rope: Rotary(each.rope, seq_len, groups.device) for each in attentions(spec) if each.rope}
        memory = execution.memory
        self._segments = [[self.layers[str(index)] for index in run] for run in memory.segments(layers)]
        # A run that drops inputs is short of memory, and its layers take far longer than a copy.
        prefetches = memory.keep_inputs_every == 1
        self._offloader = Offloader(groups.device, prefetches) if memory.offload_activations else None

    def forward(self, x: Tensor | None, batch: MicroBatch, output: Output = "loss") -> Tensor | Scores:
        """`x` comes from the stage before, if there is one, and all stages but the last give the next one's.

        The last gives the `output`: the objective to differentiate, each token's scores or logits, or the stream.
        """
        if self.embed_tokens:
            x = self.embed_tokens(torch.empty(0, device=batch.tokens.device, requires_grad=True), batch.tokens)
            if probe := batch.layer_probe:
                probe.see_stream(0, cast(Tensor, x), batch.padding_in_stream)
        stream, x = cast(Tensor, x), None
        tables = {rope: rotary.tables(batch.positions) for rope, rotary in self._rotary.items()}
        context = Context(batch, tables, routings={})
        for blocks in self._segments:
            segment = Segment([partial(_replay, block, context) for block in blocks[:-1]], self._offloader)
            for block in blocks:
                stream = block(stream, context, segment)
                if probe := batch.layer_probe:
                    probe.see_stream(1 + cast(Block, block).index, stream, batch.padding_in_stream)
            if self._offloader and not cast(Block, blocks[-1]).recomputes:
                self._offloader.flush(stream)
        if self._offloader:
            self._offloader.flush()
        if self.lm_head and self.norm is not None and output != "stream":
            return self.lm_head(stream, self.norm, batch, output)
        return stream

    def named_blocks(self) -> dict[str, Block]:
        """Returns the blocks by what their weights' names begin with."""
        return {f"model.layers.{index}.": cast(Block, block) for index, block in self.layers.items()}

    def named_weights(self) -> dict[str, nn.Parameter]:
        """Returns the parameters under their Hugging Face names. A tied head goes by the embedding's, on any stage."""
        named = {EMBEDDING: self.embed_tokens.weight} if self.embed_tokens else {}
        for prefix, block in self.named_blocks().items():
            named |= {prefix + name: weight for name, weight in block.weights.by_name().items()}
        if self.lm_head and self.norm is not None:
            named |= {FINAL_NORM: self.norm, self._head_name: self.lm_head.weight}
        return named

    def named_routing_biases(self) -> dict[str, Tensor]:
        blocks = self.named_blocks().items()
        return {prefix + name: x for prefix, block in blocks for name, x in block.weights.buffers_by_name().items()}


def _replay(block: nn.Module, context: Context, x: Tensor) -> Tensor:
    """Runs a block forward once more, without counting its own losses twice."""
    batch = copy.copy(context.batch)
    batch.sums = {}
    return block(x, context._replace(batch=batch), Segment([], None))
