"""The two tensor-parallel matmuls, each with its collectives and its backward pass.

They are torch operators, so a compiled region runs exactly this code. That fixes what is saved: a column linear keeps
only its own share of the tokens and its separate weights, and gathers and joins them again in the backward pass.
"""

from typing import Any

import torch
from torch import Tensor

from ..parallel_state.collectives import all_gather, reduce_scatter
from ..parallel_state.manager import Group


def _joined(weights: list[Tensor]) -> Tensor:
    return weights[0] if len(weights) == 1 else torch.cat(weights)


@torch.library.custom_op("ithaca::column_matmul", mutates_args=())
def column_matmul(x: Tensor, weights: list[Tensor], size: int, rank: int, name: str, gradient_only: bool) -> Tensor:
    """[tokens / tp, in] -> [tokens, out / tp]. With `gradient_only` the result is zeros, and costs no matmul."""
    if gradient_only:
        return x.new_zeros(len(x) * size, sum(map(len, weights)))
    tokens = all_gather(x, Group(size, rank, name))
    weight = _joined(weights)
    return tokens.wait() @ weight.T


@torch.library.custom_op("ithaca::column_matmul_backward", mutates_args=())
def _column_backward(
    grad: Tensor, x: Tensor, weights: list[Tensor], size: int, rank: int, name: str
) -> tuple[Tensor, Tensor]:
    tp = Group(size, rank, name)
    tokens = all_gather(x, tp)  # each collective runs beside the other matmul
    grad_x = reduce_scatter(grad @ _joined(weights), tp)
    grad_weight = grad.T @ tokens.wait()
    return grad_x.wait(), grad_weight


@torch.library.custom_op("ithaca::row_matmul", mutates_args=())
def row_matmul(x: Tensor, weight: Tensor, size: int, rank: int, name: str, gradient_only: bool) -> Tensor:
    """[tokens, in / tp] -> [tokens / tp, out]. With `gradient_only` the result is zeros, and costs no matmul."""
    if gradient_only:
        return x.new_zeros(len(x) // size, len(weight))
    return reduce_scatter(x @ weight.T, Group(size, rank, name)).wait()


@torch.library.custom_op("ithaca::row_matmul_backward", mutates_args=())
def _row_backward(grad: Tensor, x: Tensor, weight: Tensor, size: int, rank: int, name: str) -> tuple[Tensor, Tensor]:
    grad = all_gather(grad, Group(size, rank, name)).wait()
    return grad @ weight, grad.T @ x


def _save_column(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weights, *ctx.group, _ = inputs
    ctx.save_for_backward(x, *weights)


def _column_gradients(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    x, *weights = ctx.saved_tensors
    grad_x, grad_weight = _column_backward(grad, x, weights, *ctx.group)
    return grad_x, list(grad_weight.split([len(weight) for weight in weights])), None, None, None, None


def _save_row(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, *ctx.group, _ = inputs
    ctx.save_for_backward(x, weight)


def _row_gradients(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    return *_row_backward(grad, *ctx.saved_tensors, *ctx.group), None, None, None, None


column_matmul.register_autograd(_column_gradients, setup_context=_save_column)
row_matmul.register_autograd(_row_gradients, setup_context=_save_row)

# The results' shapes, for the compiler and for meta tensors.
column_matmul.register_fake(lambda x, weights, size, *_: x.new_empty(len(x) * size, sum(map(len, weights))))
row_matmul.register_fake(lambda x, weight, size, *_: x.new_empty(len(x) // size, len(weight)))
_column_backward.register_fake(lambda grad, x, *_: (x.new_empty(x.shape), x.new_empty(grad.shape[1], x.shape[1])))
_row_backward.register_fake(lambda grad, x, weight, *_: (x.new_empty(x.shape), x.new_empty(weight.shape)))
