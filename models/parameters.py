"""A tp rank's parameters, and the tensors that its layers compute on."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from ..parallel_state.collectives import differentiable, regroup
from ..parallel_state.layout import chunks, within
from ..parallel_state.manager import Group, ProcessGroupManager
from ..parallel_state.pieces import Piece
from .adapters import Adapters, adapted, adapter_names
from .attention.heads import Heads
from .ops import nf4
from .ops.linears import Linear
from .ops.main_grad import has_main_grad
from .spec import Layer, Param, Weights


def groups_of(param: Param, groups: ProcessGroupManager) -> tuple[Group, Group]:
    """Returns the ranks that split a weight for computing, and those over which FSDP shards each part."""
    return (groups.tp, groups.shard) if param.expert_dim is None else (groups.ep, groups.expert_shard)


def tp_parameter(param: Param, groups: ProcessGroupManager, frozen_dtype: torch.dtype) -> nn.Parameter:
    """Returns this tp rank's part of a weight, or this ep rank's experts, on the meta device.

    If neither splits it, each rank's gradient has only its own tokens' share. The engine sums those once a step.
    """
    learns, split = param.storage == "trained", groups_of(param, groups)[0]
    shape = [len(span) for span in param.spans(split.size, split.rank)]
    return nn.Parameter(torch.empty(shape, dtype=torch.float32 if learns else frozen_dtype, device="meta"), learns)


def piece_of(tensor: Tensor, param: Param, groups: ProcessGroupManager) -> Piece:
    """Returns this rank's shard of a weight, or of a tensor that is laid out like it."""
    split, shard = groups_of(param, groups)
    spans = param.spans(split.size, split.rank, shard.size, shard.rank)
    return Piece(tensor.detach(), tuple(span.start for span in spans), param.shape)


class LayerWeights(nn.Module):
    """A layer's parameters, built from its `Param`s.

    They are always stored in even shards over tp, so no copy counts twice in the gradient norm or a checkpoint. Where
    whole heads do not fall on those shards, as with fewer KV heads than ranks, the rows are exchanged before use.
    """

    def __init__(
        self, layer: Layer, hidden: int, adapters: Adapters | None, groups: ProcessGroupManager, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self._layer, self._tp, self._adapter_scale = layer, groups.tp, adapters.scale if adapters else 1
        self._own, self._ep = layer.params(hidden), groups.ep
        self._plain = tuple(f"{each.name}." for each in (layer.mixer, layer.ffn) if each.uses_linears_plainly)
        self.params = adapted(self._own, adapters)
        self._stored, self._used = {}, {}  # They hold each tp rank's features of the weights that tp splits.
        shares = layer.mixer.heads.over_ranks(groups.tp.size)
        for name, param in self.params.items():
            if param.tp_dim is not None:
                self._stored[name] = chunks(range(param.shape[param.tp_dim]), groups.tp.size)
                by_head = param.heads and [param.features(share, layer.mixer.heads) for share in shares]
                self._used[name] = by_head or self._stored[name]
            if param.storage == "nf4":
                self.register_buffer(_attribute(name), nf4.empty(*map(len, self._packed_box(name))))
            elif param.role == "buffer":
                self.register_buffer(_attribute(name), torch.empty(param.shape, dtype=torch.float32, device="meta"))
            else:
                self.register_parameter(_attribute(name), tp_parameter(param, groups, dtype))

    def by_name(self) -> dict[str, nn.Parameter]:
        return {name: held for name in self.params if isinstance(held := self._held(name), nn.Parameter)}

    def buffers_by_name(self) -> dict[str, Tensor]:
        return {name: self._held(name) for name, param in self.params.items() if param.role == "buffer"}

    def unpacked_pieces(self, dtype: torch.dtype) -> dict[str, Piece]:
        """Makes room for the part of each 4-bit weight that this rank computes with. `pack` takes them when filled."""
        pieces = {}
        for name, param in self.params.items():
            if param.storage == "nf4":
                box = self._packed_box(name)
                room = self._held(name).new_empty([len(span) for span in box], dtype=dtype)
                pieces[name] = Piece(room, tuple(span.start for span in box), param.shape)
        return pieces

    def pack(self, pieces: dict[str, Piece]) -> None:
        for name, piece in pieces.items():
            self._held(name).copy_(nf4.quantize(piece.data))

    def local(self) -> Weights:
        """Returns the plain tensors that this rank computes with: the layer's norms, and a dict for each sublayer."""
        weights: Weights = {self._layer.mixer.name: {}, self._layer.ffn.name: {}}
        for name, param in self._own.items():
            owner, key = self._place(name)
            into = weights[owner] if owner else weights
            if param.role == "linear":
                into[key] = self._linear(name)
            elif not isinstance(into.get(key.removesuffix(".bias")), Linear):
                into[key] = self._features(name)
        return weights

    def for_heads(self, weights: Weights, part: Heads) -> Weights:
        """Returns views of the rows of `weights`, or of their gradients, that produce some of this rank's heads."""
        mixer = self._layer.mixer
        own = dict(weights[mixer.name])
        for name, param in self._own.items():
            key, dim = self._place(name)[1], param.tp_dim or 0
            if param.heads and own.get(key) is not None and not (param.role == "linear" and dim):
                span = within(param.features(part, mixer.heads), self._used[name][self._tp.rank])
                own[key] = (
                    own[key].outputs(span) if param.role == "linear" else own[key][(slice(None),) * dim + (span,)]
                )
        return weights | {mixer.name: own}

    def _place(self, name: str) -> tuple[str | None, str]:
        """Returns the sublayer that has a weight, if any, and its key there."""
        name = name.removesuffix(".weight")
        for sublayer in self._layer.mixer, self._layer.ffn:
            if name.startswith(f"{sublayer.name}."):
                return sublayer.name, name.removeprefix(f"{sublayer.name}.")
        return None, name

    def _held(self, name: str) -> Tensor:
        return getattr(self, _attribute(name))

    def _packed_box(self, name: str) -> Sequence[range]:
        if self.params[name].expert_dim is not None:
            return self.params[name].spans(self._ep.size, self._ep.rank)
        if self.params[name].tp_dim is None:
            return self.params[name].spans(1, 0)
        (outputs, inputs), used = self.params[name].shape, self._used[name][self._tp.rank]
        is_column = self.params[name].tp_dim == 0
        return (used, range(inputs)) if is_column else (range(outputs), nf4.whole_blocks(used, inputs))

    def _linear(self, name: str) -> Linear:
        others = f"{name.removesuffix('.weight')}.bias", *adapter_names(name)
        bias, a, b = (self._features(other) if other in self.params else None for other in others)
        b = b if b is None else b * self._adapter_scale
        if self.params[name].storage != "nf4":
            weight = self._features(name)
            # On a GPU, compiled code works on a copy of rows that do not start at a multiple of 16 bytes.
            stays = weight.is_cpu or weight.shape[1] % 8 == 0
            return Linear(
                weight, bias, a, b, has_main_grad=stays and name.startswith(self._plain) and has_main_grad(weight)
            )
        first_column = self._used[name][self._tp.rank].start % nf4.BLOCK if self.params[name].tp_dim else 0
        return Linear(self._held(name), bias, a, b, first_column)

    def _features(self, name: str) -> Tensor:
        shard, dim = self._held(name), self.params[name].tp_dim
        if dim is None or (used := self._used[name]) == (stored := self._stored[name]):
            return shard
        fetch = partial(regroup, have=stored, want=used, group=self._tp)
        give_back = partial(regroup, have=used, want=stored, group=self._tp)
        return differentiable(shard.movedim(dim, 0), fetch, give_back).movedim(0, dim)


def _attribute(name: str) -> str:
    """A module's own parameter cannot have a dot in its name."""
    return name.replace(".", "/")
