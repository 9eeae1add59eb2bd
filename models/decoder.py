"""The model: embedding, blocks, head and loss. It is built on the meta device, and may be one stage of a pipeline."""

from typing import Literal, cast

from torch import Tensor, nn

from .adapters import Adapters, adapted
from .batch import MicroBatch
from .block import Block
from .embedding import VocabParallelEmbedding
from .execution import Context, Execution
from .loss import HeadLoss, Scores, Targets
from .loss_terms import LossTerm
from .mixers.softmax import attentions
from .offload import Offloader
from .ops.rotary import Rotary
from .parameters import local, tp_parameter
from .spec import EMBEDDING, FINAL_NORM, HEAD, ModelSpec

Output = Literal["loss", "scores"]


class VocabParallelHead(nn.Module):
    """The loss runs inside this module's forward pass, while FSDP has its weight gathered."""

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
        if output == "scores":
            return self._loss.scores(x, norm, local(self.weight), batch.targets)
        loss = self._loss(x, norm, local(self.weight), Targets(batch.targets, batch.positions, batch.loss_weight))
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
        self.layers = nn.ModuleDict({str(index): Block(spec, index, adapters, execution) for index in layers})
        self.norm = ends[FINAL_NORM] if last else None
        self.lm_head = VocabParallelHead(ends[self._head_name], spec, loss_terms, execution) if last else None
        self._rotary = {each.rope: Rotary(each.rope, seq_len, groups.device) for each in attentions(spec) if each.rope}
        self._offloader = Offloader(groups.device) if execution.memory.offload_activations else None

    def forward(self, x: Tensor | None, batch: MicroBatch, output: Output = "loss") -> Tensor | Scores:
        """`x` comes from the stage before, if there is one, and all stages but the last give the next one's.

        The last gives the `output`: the objective to differentiate, or each token's scores.
        """
        stream = self.embed_tokens(batch.tokens) if self.embed_tokens else cast(Tensor, x)
        if output == "loss" and not stream.requires_grad:  # FSDP and pipelines hang their hooks on this gradient.
            stream = stream + stream.new_zeros((), requires_grad=True)
        tables = {rope: rotary.tables(batch.positions) for rope, rotary in self._rotary.items()}
        context = Context(batch, tables, self._offloader)
        for block in self.layers.values():
            stream = block(stream, context)
        if self._offloader:
            self._offloader.end_forward()
        if self.lm_head and self.norm is not None:
            return self.lm_head(stream, local(self.norm), batch, output)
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
