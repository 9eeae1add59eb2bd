"""The two tensor-parallel matmuls, each with its collectives and its backward pass.

They are torch operators, so a compiled region runs exactly this code. That fixes what is saved: a column linear keeps
only its own share of the tokens, and gathers them again in the backward pass. A frozen weight keeps no tokens, and a
4-bit one is unpacked for each use.

With `to_main_grad`, the backward pass adds the weights' gradients to their `MainGrad`, and gives autograd none. The
compiler does not know of that, so it is only for sublayers that say `uses_linears_plainly`.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ...parallel_state.collectives import all_gather, all_reduce, reduce_scatter
from ...parallel_state.layout import even_parts
from ...parallel_state.manager import Group
from . import nf4
from .main_grad import add_product, main_grad_of

# A collective is cut into slices, each of which travels beside another's matmul. Thinner ones would idle a GPU.
MOST_SLICES, THINNEST_SLICE = 4, 1024


def _slices(size: int, tp: Group) -> list[slice]:
    count = min(MOST_SLICES, size // THINNEST_SLICE) if tp.size > 1 else 1
    return [slice(part.start, part.stop) for part in even_parts(range(size), max(count, 1))]


def joined(weights: list[Tensor]) -> list[Tensor]:
    """Returns one view of all the weights if they lie end to end, as gathered ones do, and otherwise each."""
    first = weights[0]
    if len(weights) == 1 or not all(
        a.untyped_storage() is b.untyped_storage()
        and a.is_contiguous()
        and b.is_contiguous()
        and a.storage_offset() + a.numel() == b.storage_offset()
        for a, b in pairwise(weights)
    ):
        return weights
    return [first.as_strided([sum(map(Tensor.numel, weights))], [1]).view(sum(map(len, weights)), *first.shape[1:])]


def dense(weights: list[Tensor], columns: int, dtype: torch.dtype, first_column: int = 0) -> Tensor:
    parts = joined(weights)
    matrix = parts[0] if len(parts) == 1 else torch.cat(parts)
    return nf4.dequantize(matrix, columns, dtype, first_column) if matrix.dtype == torch.uint8 else matrix


def _weight_gradient(grad: Tensor, x: Tensor, weights: list[Tensor], to_main_grad: bool) -> Tensor:
    if not to_main_grad:
        return torch.mm(grad.T, x)
    parts = joined(weights)
    for part, columns in zip(parts, grad.split([len(part) for part in parts], dim=1), strict=True):
        add_product(*main_grad_of(part).claim(part), columns.T, x)
    return grad.new_empty(0)


def _gathered_times(x: Tensor, matrix: Tensor, tp: Group) -> Tensor:
    """Multiplies every rank's `x` by `matrix`. This rank's tokens go first, while the others' first slice arrives."""
    spans = _slices(len(x), tp)
    arriving = [all_gather(x[span], tp) for span in spans]
    y = x.new_empty(tp.size, len(x), matrix.shape[1])
    torch.mm(x, matrix, out=y[tp.rank])
    for span in spans:
        for rank, tokens in enumerate(arriving.pop(0).wait().chunk(tp.size)):
            if rank != tp.rank:
                torch.mm(tokens, matrix, out=y[rank, span])
    return y.flatten(0, 1)


@torch.library.custom_op("ithaca::column_matmul", mutates_args=())
def column_matmul(
    x: Tensor,
    weights: list[Tensor],
    size: int,
    rank: int,
    name: str,
    to_main_grad: bool,
    gradient_only: bool,
) -> Tensor:
    """Maps [tokens / tp, in] to [tokens, out / tp]. With `gradient_only` the result is zeros, and costs no matmul."""
    if gradient_only:
        return x.new_zeros(len(x) * size, sum(map(len, weights)))
    tp = Group(size, rank, name)
    if size > 1 and len(x) >= THINNEST_SLICE:
        return _gathered_times(x, dense(weights, x.shape[1], x.dtype).T, tp)
    tokens = all_gather(x, tp)
    weight = dense(weights, x.shape[1], x.dtype)
    return torch.mm(tokens.wait(), weight.T)


@torch.library.custom_op("ithaca::column_matmul_backward", mutates_args=())
def _column_backward(
    grad: Tensor,
    x: Tensor | None,
    weights: list[Tensor],
    inputs: int,
    size: int,
    rank: int,
    name: str,
    to_main_grad: bool,
) -> tuple[Tensor, Tensor]:
    tp = Group(size, rank, name)
    tokens = None if x is None else all_gather(x, tp)  # Each collective runs beside the other matmul.
    grad_x = reduce_scatter(torch.mm(grad, dense(weights, inputs, grad.dtype)), tp)
    grad_weight = _weight_gradient(grad, tokens.wait(), weights, to_main_grad) if tokens else grad.new_empty(0)
    return grad_x.wait(), grad_weight


@torch.library.custom_op("ithaca::row_matmul", mutates_args=())
def row_matmul(
    x: Tensor,
    weight: Tensor,
    first_column: int,
    size: int,
    rank: int,
    name: str,
    to_main_grad: bool,
    gradient_only: bool,
) -> Tensor:
    """Maps [tokens, in / tp] to [tokens / tp, out]. With `gradient_only` the result is zeros, and costs no matmul."""
    if gradient_only:
        return x.new_zeros(len(x) // size, len(weight))
    tp, weight = Group(size, rank, name), dense([weight], x.shape[1], x.dtype, first_column)
    spans = _slices(len(weight), tp)
    leaving = [reduce_scatter(torch.mm(x, weight[span].T), tp) for span in spans]
    return leaving[0].wait() if len(spans) == 1 else torch.cat([part.wait() for part in leaving], dim=1)


@torch.library.custom_op("ithaca::row_matmul_backward", mutates_args=())
def _row_backward(
    grad: Tensor,
    x: Tensor | None,
    weight: Tensor,
    inputs: int,
    first_column: int,
    size: int,
    rank: int,
    name: str,
    to_main_grad: bool,
) -> tuple[Tensor, Tensor]:
    arriving = all_gather(grad, Group(size, rank, name))
    weight = dense([weight], inputs, grad.dtype, first_column)
    if size > 1 and len(grad) >= THINNEST_SLICE:  # This rank's own tokens need not wait.
        own = slice(rank * len(grad), (rank + 1) * len(grad))
        grad_x = grad.new_empty(size * len(grad), inputs)
        torch.mm(grad, weight, out=grad_x[own])
        grad = arriving.wait()
        for others in (slice(own.start), slice(own.stop, None)):
            torch.mm(grad[others], weight, out=grad_x[others])
    else:
        grad = arriving.wait()
        grad_x = torch.mm(grad, weight)
    return grad_x, grad.new_empty(0) if x is None else _weight_gradient(grad, x, [weight], to_main_grad)


@torch.library.custom_op("ithaca::sum_over_ranks", mutates_args=())
def sum_over_ranks(x: Tensor, size: int, rank: int, name: str) -> Tensor:
    """Each rank goes on with its own features, so the gradient is a sum too."""
    return all_reduce(x.clone(memory_format=torch.contiguous_format), Group(size, rank, name))


@torch.library.custom_op("ithaca::gather_tokens", mutates_args=())
def gather_tokens(x: Tensor, size: int, rank: int, name: str) -> Tensor:
    return all_gather(x, Group(size, rank, name)).wait()


@torch.library.custom_op("ithaca::gather_tokens_backward", mutates_args=())
def _gather_backward(grad: Tensor, size: int, rank: int, name: str) -> Tensor:
    return reduce_scatter(grad, Group(size, rank, name)).wait()


def _save_group(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.group = inputs[1:]


def _save_column(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weights, *settings, ctx.to_main_grad, _ = inputs
    ctx.settings = x.shape[1], *settings
    ctx.save_for_backward(x if weights[0].requires_grad else None, *weights)


def _column_gradients(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    x, *weights = ctx.saved_tensors
    grad_x, grad_weight = _column_backward(grad, x, weights, *ctx.settings, ctx.to_main_grad)
    if x is None or ctx.to_main_grad:
        return grad_x, [None] * len(weights), *[None] * 5
    return grad_x, list(grad_weight.split([len(weight) for weight in weights])), *[None] * 5


def _save_row(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, *settings, ctx.to_main_grad, _ = inputs
    ctx.settings = x.shape[1], *settings
    ctx.save_for_backward(x if weight.requires_grad else None, weight)


def _row_gradients(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    x, weight = ctx.saved_tensors
    grad_x, grad_weight = _row_backward(grad, x, weight, *ctx.settings, ctx.to_main_grad)
    return grad_x, None if x is None or ctx.to_main_grad else grad_weight, *[None] * 6


column_matmul.register_autograd(_column_gradients, setup_context=_save_column)
row_matmul.register_autograd(_row_gradients, setup_context=_save_row)
sum_over_ranks.register_autograd(
    lambda ctx, grad: (sum_over_ranks(grad, *ctx.group), None, None, None), setup_context=_save_group
)
gather_tokens.register_autograd(
    lambda ctx, grad: (_gather_backward(grad, *ctx.group), None, None, None), setup_context=_save_group
)

# The results' shapes, for the compiler and for meta tensors.
column_matmul.register_fake(lambda x, weights, size, *_: x.new_empty(len(x) * size, sum(map(len, weights))))
row_matmul.register_fake(lambda x, weight, first_column, size, *_: x.new_empty(len(x) // size, len(weight)))
gather_tokens.register_fake(lambda x, size, *_: x.new_empty(len(x) * size, *x.shape[1:]))
_gather_backward.register_fake(lambda grad, size, *_: grad.new_empty(len(grad) // size, *grad.shape[1:]))
sum_over_ranks.register_fake(lambda x, *_: x.new_empty(x.shape))


@_column_backward.register_fake
def _(grad: Tensor, x: Tensor | None, weights: Any, inputs: int, size: int, *rest: Any) -> tuple[Tensor, Tensor]:
    to_main_grad = rest[-1]
    shape = [0] if x is None or to_main_grad else [grad.shape[1], inputs]
    return grad.new_empty(len(grad) // size, inputs), grad.new_empty(shape)


@_row_backward.register_fake
def _(grad: Tensor, x: Tensor | None, weight: Tensor, inputs: int, _: int, size: int, *rest: Any) -> tuple[Tensor, ...]:
    to_main_grad = rest[-1]
    shape = [0] if x is None or to_main_grad else [len(weight), inputs]
    return grad.new_empty(len(grad) * size, inputs), grad.new_empty(shape)
