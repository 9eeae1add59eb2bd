"""The model: embedding, blocks, head and loss. It is built on the meta device, and may be one stage of a pipeline."""

import torch
from torch import Tensor, nn

from ..parallel_state.layout import chunks
from .architecture import Architecture
from .batch import MicroBatch
from .block import Block, Execution
from .layers import ParallelLinear, RMSNorm, VocabParallelEmbedding
from .loss import HeadLoss, Loss, Scores
from .offload import Offloader
from .ops.rope import Rotary
from .parameters import local, tp_parameter


class VocabParallelHead(nn.Module):
    """The loss runs inside this module's forward pass, while FSDP has its weight gathered."""

    def __init__(self, architecture: Architecture, execution: Execution, z_loss: float) -> None:
        super().__init__()
        groups = execution.groups
        self.weight = tp_parameter((architecture.vocab_size, architecture.hidden_size), 0, groups)
        self._loss = HeadLoss(
            vocab_size=architecture.vocab_size,
            first_id=chunks(range(architecture.vocab_size), groups.tp.size)[groups.tp.rank].start,
            eps=architecture.rms_norm_eps,
            tp=groups.tp,
            tile_tokens=execution.memory.loss_tile_tokens,
            z_loss=z_loss,
            compile=execution.compile,
            norm_backend=execution.norm,
        )

    def forward(self, x: Tensor, norm: Tensor, batch: MicroBatch) -> Loss | Scores:
        if not torch.is_grad_enabled():
            return self._loss.scores(x, norm, local(self.weight), batch.targets)
        return self._loss(x, norm, local(self.weight), batch.targets, batch.loss_weight)


class Decoder(nn.Module):
    def __init__(
        self,
        architecture: Architecture,
        execution: Execution,
        *,
        seq_len: int,
        z_loss: float = 0.0,
        layers: range | None = None,
        first: bool = True,
        last: bool = True,
    ) -> None:
        """A pipeline stage has only `layers`; the `first` has the embedding, and the `last` the head."""
        super().__init__()
        groups, vocab_size, hidden = execution.groups, architecture.vocab_size, architecture.hidden_size
        layers = range(architecture.num_hidden_layers) if layers is None else layers
        self.tied = architecture.tie_word_embeddings
        self.embed_tokens = (
            VocabParallelEmbedding(vocab_size, hidden, groups, architecture.pad_token_id) if first else None
        )
        self.layers = nn.ModuleDict({str(layer): Block(architecture, layer, execution) for layer in layers})
        self.norm = RMSNorm(hidden, groups) if last else None
        self.lm_head = VocabParallelHead(architecture, execution, z_loss) if last else None
        if self.tied and self.embed_tokens and self.lm_head:
            self.lm_head.weight = self.embed_tokens.weight
        self._rotary = Rotary(architecture, seq_len, groups.device)
        self._offloader = Offloader(groups.device) if execution.memory.offload_activations else None

    def forward(self, x: Tensor | None, batch: MicroBatch) -> Tensor | Loss | Scores:
        """`x` comes from the stage before, if there is one, and all stages but the last give the next one's.

        The last gives the loss, or, with gradients off, each token's scores.
        """
        if self.embed_tokens:
            x = self.embed_tokens(batch.tokens)
        assert x is not None
        if torch.is_grad_enabled() and not x.requires_grad:  # FSDP and pipelines hang their hooks on this gradient
            x = x + x.new_zeros((), requires_grad=True)
        rotary = self._rotary.tables(batch.positions)
        for block in self.layers.values():
            x = block(x, rotary, batch, self._offloader)
        if self._offloader:
            self._offloader.end_forward()
        if self.norm and self.lm_head:
            return self.lm_head(x, self.norm.local(), batch)
        return x  # pyright: ignore[reportReturnType]

    def named_linears(self) -> dict[str, ParallelLinear]:
        """By the Hugging Face name of their weight."""
        return {f"model.{name}.weight": m for name, m in self.named_modules() if isinstance(m, ParallelLinear)}

    def named_weights(self) -> dict[str, nn.Parameter]:
        """The parameters under their Hugging Face names. A tied head goes by the embedding's, on any stage."""
        head = "model.embed_tokens.weight" if self.tied else "lm_head.weight"
        return {head if name == "lm_head.weight" else f"model.{name}": p for name, p in self.named_parameters()}
