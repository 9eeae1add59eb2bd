"""The tensor-parallel matmuls of `matmuls.py` in FP8.

An input or a gradient is cast once, to both layouts, and the input is saved in FP8. Its scale is found outside the
operators, where the compiler sees it. Tokens that tp gathers are the exception: they travel, and are saved, in the
run's dtype, and are cast on arrival. A weight is cast for each use, since its two layouts would double its memory.
"""

from typing import Any

import torch
from torch import Tensor

from ...parallel_state.collectives import all_gather, reduce_scatter
from ...parallel_state.manager import Group
from . import fp8
from .fp8 import E4M3, E5M2, Operand, aligned
from .main_grad import add_gradient, main_grad_of
from .matmuls import dense, joined


def fp8_matmul(
    x: Tensor,
    weights: list[Tensor],
    first_column: int,
    is_column: bool,
    tp: Group,
    backend: str,
    to_main_grad: bool,
    gradient_only: bool,
) -> Tensor:
    """Does what `column_matmul` or `row_matmul` does."""
    scale = plain = transposed = None
    if not (is_column and tp.size > 1):
        scale, learns = fp8.scale_of(x, E4M3), torch.is_grad_enabled() and weights[0].requires_grad
        if learns or not gradient_only:
            plain, transposed = _cast(x.detach(), scale, backend, not gradient_only, learns)
    settings = first_column, is_column, tp.size, tp.rank, tp.name, backend, to_main_grad
    return _forward(x, weights, scale, plain, transposed, *settings, gradient_only)


def keep_scales(weights: Tensor) -> dict[Any, Tensor]:
    """Has the scales of the weights in this buffer found only once. Clear the result when the weights may change."""
    scales: dict[Any, Tensor] = {}
    setattr(weights.untyped_storage(), "fp8_scales", scales)  # noqa: B010 (storages have no such field of their own)
    return scales


def _cast_weights(weights: list[Tensor], matrix: Tensor, backend: str, transposed: bool) -> Operand:
    """`matrix` is the weights, joined and unpacked."""
    storage = weights[0].untyped_storage()
    share_it = all(weight.untyped_storage() is storage for weight in weights)
    scales = getattr(storage, "fp8_scales", {}) if share_it else {}
    place = tuple((weight.storage_offset(), weight.shape, weight.stride()) for weight in weights)
    if place not in scales:
        scales[place] = fp8.scale_of(matrix, E4M3)
    return fp8.cast(matrix, scales[place], E4M3, backend, not transposed, transposed)[transposed]


def _groups(is_column: bool, tp: Group) -> tuple[Group, Group]:
    """Returns the ranks over which the input's tokens are split, and those over which the output's are."""
    return (tp, Group()) if is_column else (Group(), tp)


@torch.library.custom_op("ithaca::fp8_cast", mutates_args=())
def _cast(x: Tensor, scale: Tensor, backend: str, plain: bool, transposed: bool) -> tuple[Tensor, Tensor]:
    first, second = fp8.cast(x, scale, E4M3, backend, plain, transposed)
    return first.data, second.data


@torch.library.custom_op("ithaca::fp8_matmul", mutates_args=())
def _forward(
    x: Tensor,
    weights: list[Tensor],
    scale: Tensor | None,
    plain: Tensor | None,
    transposed: Tensor | None,
    first_column: int,
    is_column: bool,
    size: int,
    rank: int,
    name: str,
    backend: str,
    to_main_grad: bool,
    gradient_only: bool,
) -> Tensor:
    before, after = _groups(is_column, Group(size, rank, name))
    shape = len(x) * before.size, sum(map(len, weights))
    if gradient_only:
        return x.new_zeros(shape[0] // after.size, shape[1])
    arriving = all_gather(x, before)
    weight = _cast_weights(weights, dense(weights, x.shape[1], x.dtype, first_column), backend, transposed=False)
    if plain is None or scale is None:
        tokens = _cast_gathered(arriving.wait(), backend, transposed=False)
    else:
        tokens = Operand(plain, scale)
    return reduce_scatter(fp8.product(tokens, weight, shape, x.dtype, backend), after).wait()


def _cast_gathered(x: Tensor, backend: str, transposed: bool) -> Operand:
    return fp8.cast(x, fp8.scale_of(x, E4M3), E4M3, backend, not transposed, transposed)[transposed]


@torch.library.custom_op("ithaca::fp8_matmul_backward", mutates_args=())
def _backward(
    grad: Tensor,
    grad_scale: Tensor | None,
    saved: Tensor | None,
    scale: Tensor | None,
    weights: list[Tensor],
    inputs: int,
    first_column: int,
    is_column: bool,
    size: int,
    rank: int,
    name: str,
    backend: str,
    to_main_grad: bool,
) -> tuple[Tensor, Tensor]:
    """`saved` is the input's transpose in FP8, or without a `scale` this rank's tokens. A frozen weight has neither."""
    (before, after), dtype = _groups(is_column, Group(size, rank, name)), grad.dtype
    arriving, tokens = all_gather(grad, after), None if saved is None else all_gather(saved, before)
    weight = _cast_weights(weights, dense(weights, inputs, dtype, first_column), backend, transposed=True)
    grad = arriving.wait()
    rows, outputs = grad.shape
    grad_scale = fp8.scale_of(grad, E5M2) if grad_scale is None else grad_scale
    plain, transposed = fp8.cast(grad, grad_scale, E5M2, backend, transposed=saved is not None)
    grad_weight = grad.new_empty(0)
    del grad
    leaving = reduce_scatter(fp8.product(plain, weight, (rows, inputs), dtype, backend), before)
    del plain, weight
    if tokens:
        x = _cast_gathered(tokens.wait(), backend, transposed=True) if scale is None else Operand(tokens.wait(), scale)
        if to_main_grad:
            _add_to_main_grad(joined(weights), transposed, x, dtype, backend)
        else:
            grad_weight = fp8.product(transposed, x, (outputs, inputs), dtype, backend)
    return leaving.wait(), grad_weight


def _add_to_main_grad(parts: list[Tensor], grad: Operand, x: Operand, dtype: torch.dtype, backend: str) -> None:
    """The matmul writes there itself if its result has the weight's layout, and it can add or need not."""
    weight, main_grad = parts[0], main_grad_of(parts[0])
    fits = len(parts) == 1 and weight.is_contiguous() and weight.shape == (len(grad.data), len(x.data))
    if fits and grad.data.numel() and (fp8.can_add(backend) or main_grad.is_empty_at(weight)):
        total, first = main_grad.claim(weight)
        fp8.multiply_into(total, grad, x, backend, adds=not first)
        return
    sizes = [len(part) for part in parts]
    terms = fp8.product(grad, x, (sum(sizes), weight.shape[1]), dtype, backend)
    for part, term in zip(parts, terms.split(sizes), strict=True):
        add_gradient(part, term)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weights, scale, _, transposed, first_column, is_column, size, *others, ctx.to_main_grad, _ = inputs
    ctx.settings, ctx.gathers_grad = (x.shape[1], first_column, is_column, size, *others), size > 1 and not is_column
    saved = (x if scale is None else transposed, scale) if weights[0].requires_grad else (None, None)
    ctx.save_for_backward(*saved, *weights)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    saved, scale, *weights = ctx.saved_tensors
    grad_scale = None if ctx.gathers_grad else fp8.scale_of(grad, E5M2)
    grad_x, grad_weight = _backward(grad, grad_scale, saved, scale, weights, *ctx.settings, ctx.to_main_grad)
    if saved is None or ctx.to_main_grad:
        return grad_x, [None] * len(weights), *[None] * 11
    return grad_x, list(grad_weight.split([len(weight) for weight in weights])), *[None] * 11


_forward.register_autograd(_gradients, setup_context=_save)


# The results' shapes, for the compiler and for meta tensors.
@_cast.register_fake
def _(x: Tensor, scale: Tensor, backend: str, plain: bool, transposed: bool) -> tuple[Tensor, ...]:
    shape = [aligned(size) for size in x.shape]
    return x.new_empty(shape if plain else [0], dtype=E4M3), x.new_empty(shape[::-1] if transposed else [0], dtype=E4M3)


@_forward.register_fake
def _(x: Tensor, weights: Any, *rest: Any) -> Tensor:
    _scale, _plain, _transposed, _first_column, is_column, size, *_ = rest
    return x.new_empty(len(x) * size if is_column else len(x) // size, sum(map(len, weights)))


@_backward.register_fake
def _(grad: Tensor, grad_scale: Any, saved: Any, scale: Any, weights: Any, inputs: int, *rest: Any) -> Any:
    _first_column, is_column, size, *_, to_main_grad = rest
    shape = [0] if saved is None or to_main_grad else [grad.shape[1], inputs]
    return grad.new_empty(len(grad) // size if is_column else len(grad) * size, inputs), grad.new_empty(shape)
