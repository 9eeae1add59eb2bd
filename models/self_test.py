"""Tests a back end against plain float64 arithmetic on a small case, forward and backward.

Each self-test gives None, or a sentence that says how the back end disagrees or what it raised. None of them touches
the global random state.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor

from ..parallel_state.errors import Failure
from .attention.kernels import Kernel, Needs, candidates
from .attention.kernels.interface import segments
from .attention.masks import Mask
from .ops import fp8
from .ops.grouped import Groups, cast_matrices
from .ops.main_grad import add_product
from .ops.norms import rms_norm

Comparison = tuple[str, Tensor, Tensor]  # It holds a name, the back end's result and the reference's.

# Several times what rounding gives, and a fraction of what a fault does. fp32 leaves room for TF32.
TOLERANCE = {torch.bfloat16: 2**-5, torch.float16: 2**-5, torch.float32: 2**-8, torch.float64: 2**-8}


def verdict(name: str, comparisons: Iterable[Comparison], tolerance: float) -> str | None:
    """`comparisons` is lazy, so that what it raises is caught here."""
    try:
        with torch.inference_mode(False), torch.enable_grad():
            for what, found, expected in comparisons:
                if found.shape != expected.shape:
                    return f"{name} gives {what} the shape {list(found.shape)}, not {list(expected.shape)}."
                error = _error(found.detach().double(), expected.detach())
                if not error <= tolerance:
                    return f"{name} is off by {error:.2%} in {what}, where rounding explains {tolerance:.2%}."
    except Exception as error:
        return f"{name} raised {type(error).__name__}: {str(error).strip().rstrip('.')}."
    return None


def _error(found: Tensor, expected: Tensor) -> float:
    """Returns the error overall or at the worst element, whichever is more. A NaN stays one."""
    wrong = found - expected
    return torch.maximum(wrong.norm() / expected.norm(), wrong.abs().max() / expected.abs().max()).item()


def normal_numbers(device: torch.device, dtype: torch.dtype) -> Callable[..., Tensor]:
    """Returns a function from a shape to the next seeded tensor."""
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, device="cpu").to(device, dtype)


@cache
def self_tested_kernel(needs: Needs) -> Kernel:
    """Returns the fastest kernel that passes. It may be called inside any model's forward pass."""

    def self_test(kernel: Kernel) -> str | None:
        torch.get_device_module(needs.device).set_device(needs.device)
        return self_test_attention(kernel, needs)

    with ThreadPoolExecutor(1) as apart:  # A new thread is free of the caller's autocast and checkpointing hooks.
        for kernel in candidates("auto", needs):
            if not (problem := apart.submit(self_test, kernel).result()):
                return kernel
            warnings.warn(f"{problem} It is passed over.", stacklevel=1)
    raise Failure(f"No attention kernel gives the right result on {needs.device}. Check it with `ithaca doctor`.")


def self_test_attention(kernel: Kernel, needs: Needs) -> str | None:
    kernel = kernel.for_self_test()
    long = max(256, kernel.shortest)
    documents = 0, 1, 38, long + 75, long + 205
    masks = {
        "packed documents": Mask(documents, documents, causal=True, window_left=None),
        "a ring block with more queries than keys": Mask((0, long + 37), (0, long), causal=False, window_left=None),
        "a ring block with one query": Mask((0, 1), (0, 150), causal=False, window_left=None),
    }
    if needs.windowed:
        masks["a sliding window"] = Mask(documents, documents, causal=True, window_left=20)
        masks["a ring block at a window's edge"] = Mask((0, 140), (0, 170), causal=False, window_left=9)
    # Latent attention has a key for every head. Its values are padded for a kernel that does not take them narrow.
    is_narrow = needs.value_size and kernel.takes_narrow_values(needs.device, needs.head_size, needs.value_size)
    needs, heads = (needs, (4, 4)) if is_narrow else (needs._replace(value_size=None), (4, 2))
    cases = [_attention(kernel, needs, case, mask, heads) for case, mask in masks.items()]
    cases.append(_attention(kernel, needs, "a single head", masks["packed documents"], (1, 1)))
    return verdict(kernel.name, chain(*cases), TOLERANCE[needs.dtype])


def _attention(kernel: Kernel, needs: Needs, case: str, mask: Mask, heads: tuple[int, int]) -> Iterator[Comparison]:
    """The backward pass is that of one block in a ring: other keys have their share of the output."""
    normal = normal_numbers(needs.device, needs.dtype)
    queries, keys = mask.cu_seqlens_q[-1], mask.cu_seqlens_k[-1]
    q, grad, others = normal(3, queries, heads[0], needs.head_size)
    k, v = normal(keys, 2, heads[1], needs.head_size).unbind(1)  # The ring hands them over strided.
    if size := needs.value_size:
        v, grad, others = v[..., -size:], grad[..., :size].contiguous(), others[..., :size].contiguous()
    leaves = [x.double().requires_grad_() for x in (q, k, v)]
    own_out, own_lse = _dense_attention(*leaves, mask=mask)
    lse = torch.logaddexp(own_lse, own_lse.detach() + normal(heads[0], queries))
    out = others.double().lerp(own_out, (own_lse - lse).exp().T[..., None])
    expected = torch.autograd.grad(out, leaves, grad.double())

    found_out, found_lse = kernel.forward(q, k, v, mask)
    yield f"the output for {case}", found_out, own_out
    yield f"the log-sum-exp for {case}", (found_lse - own_lse).exp(), torch.ones_like(own_lse)
    strided_lse = lse.detach().to(torch.promote_types(q.dtype, torch.float32)).T.contiguous().T
    found = kernel.backward(grad, q, k, v, out.detach().to(q.dtype), strided_lse, mask)
    yield from zip((f"the gradient of {x} for {case}" for x in "QKV"), found, expected, strict=True)


def _dense_attention(*qkv: Tensor, mask: Mask) -> tuple[Tensor, Tensor]:
    q, k, v = (x.repeat_interleave(qkv[0].shape[1] // x.shape[1], dim=1).transpose(0, 1) for x in qkv)
    seen = torch.zeros(q.shape[1], k.shape[1], dtype=torch.bool, device=q.device)
    positions = partial(torch.arange, device=q.device)
    for queries, keys in segments(mask):
        behind = positions(-len(queries), 0)[:, None] - positions(-len(keys), 0)
        within = behind <= (len(keys) if mask.window_left is None else mask.window_left)
        seen[queries.start : queries.stop, keys.start : keys.stop] = within & (behind >= 0) if mask.causal else within
    scores = (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(~seen, -torch.inf)
    return (scores.softmax(-1) @ v).transpose(0, 1), scores.logsumexp(-1)


def self_test_fp8(backend: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """The operands lie on FP8's grid, so that its rounding cannot hide a fault, and far outside its range."""

    def cast(x: Tensor, to: torch.dtype) -> tuple[fp8.Operand, fp8.Operand]:
        return fp8.cast(x, fp8.scale_of(x, to), to, backend)

    def product(left: fp8.Operand, right: fp8.Operand, like: Tensor) -> Tensor:
        return fp8.product(left, right, (len(like), like.shape[1]), dtype, backend)

    def comparisons() -> Iterator[Comparison]:
        normal = normal_numbers(torch.device("cpu"), torch.float32)
        x, weight, grad = (
            (normal(*shape).to(torch.float8_e5m2).float() * 2.0**power).to(device, dtype)
            for shape, power in [((150, 72), 12), ((200, 72), -14), ((150, 200), -24)]
        )
        xs, weights, grads = cast(x, fp8.E4M3), cast(weight, fp8.E4M3), cast(grad, fp8.E5M2)
        zeros, expected = cast(grad * 0, fp8.E5M2), grad.double().T @ x.double()
        yield "the output", product(xs[0], weights[0], grad), x.double() @ weight.double().T
        yield "the input's gradient", product(grads[0], weights[1], x), grad.double() @ weight.double()
        yield "the weight's gradient", product(grads[1], xs[1], weight), expected
        yield "a gradient of zeros", product(zeros[0], weights[1], x) + 1, torch.ones_like(x).double()
        total = torch.full([fp8.aligned(size) for size in weight.shape], torch.nan, dtype=torch.float32, device=device)
        for terms in range(1, 2 + fp8.can_add(backend)):
            fp8.multiply_into(total, grads[1], xs[1], backend, adds=terms > 1)
            yield "the sum of the weight's gradients", total[: len(weight), : x.shape[1]], terms * expected

    return verdict(f"FP8 by {backend}", comparisons(), TOLERANCE[torch.bfloat16])


def self_test_experts(backend: str, device: torch.device, dtype: torch.dtype, plays_gpu: bool = False) -> str | None:
    """`backend` is FP8's. The groups are uneven and some are empty, and the operands lie on FP8's grid."""

    def comparisons() -> Iterator[Comparison]:
        sizes, normal = [0, 37, 1, 0, 150, 0], normal_numbers(torch.device("cpu"), torch.float32)
        shapes = (sum(sizes), 80), (len(sizes), 48, 80), (sum(sizes), 48)
        x, weight, grad = (normal(*shape).to(torch.float8_e5m2).to(device, dtype) for shape in shapes)
        owners = torch.tensor(sizes, device="cpu")
        own = (
            F.one_hot(torch.arange(len(sizes), device="cpu").repeat_interleave(owners), len(sizes)).to(device).double()
        )
        groups = Groups(sizes, device, plays_gpu)
        for what, rows, matrices in ("the output", x, weight), ("the input's gradient", grad, weight.mT):
            expected = torch.einsum("rg,ri,goi->ro", own, rows.double(), matrices.double())
            if backend == "off":
                yield what, groups.multiply(rows, matrices.mT), expected
            else:
                yield what, groups.multiply_fp8(rows, cast_matrices(matrices), backend), expected
        total = torch.full(weight.shape, torch.nan, dtype=torch.float32, device=device)
        for terms in 1, 2:
            groups.add_gradient(total, terms == 1, grad, x)
            yield "the weights' gradient", total, terms * torch.einsum("rg,ro,ri->goi", own, grad.double(), x.double())

    name = "The experts' grouped matmul" + " in FP8" * (backend != "off")
    return verdict(name, comparisons(), TOLERANCE[dtype if backend == "off" else torch.bfloat16])


def self_test_norm(backend: str, device: torch.device, dtype: torch.dtype) -> str | None:
    def comparisons() -> Iterator[Comparison]:
        normal, eps = normal_numbers(device, dtype), 0.5  # It is so large that ignoring it would show.
        for shape in (70, 1024), (70, 3, 128):  # These are a block's input, and the heads of Q.
            x, weight, grad = normal(*shape, 2)[..., 0], normal(shape[-1]), normal(*shape)
            ours = [leaf.requires_grad_() for leaf in (x, weight)]
            plain = [leaf.detach().double().requires_grad_() for leaf in ours]
            found = rms_norm(x, weight, eps, backend)
            expected = plain[0] * (plain[0].square().mean(-1, keepdim=True) + eps).rsqrt() * plain[1]
            yield "the output", found, expected
            gradients = torch.autograd.grad(found, ours, grad), torch.autograd.grad(expected, plain, grad.double())
            yield from zip(["the input's gradient", "the weight's gradient"], *gradients, strict=True)

    return verdict(f"RMSNorm by {backend}", comparisons(), TOLERANCE[dtype])


def self_test_main_grad(device: torch.device, dtype: torch.dtype) -> str | None:
    def comparisons() -> Iterator[Comparison]:
        grad, x = normal_numbers(device, dtype)(2, 150, 72)
        total, expected = torch.full((72, 72), torch.nan, device=device), grad.double().T @ x.double()
        add_product(total, True, grad.T, x)
        yield "a first term", total, expected
        add_product(total.add_(2**12), False, grad.T, x)  # A sum in bf16 would lose most of this term.
        yield "a further term", total - 2**12, 2 * expected

    return verdict("The matmul that sums a weight's gradient in fp32", comparisons(), TOLERANCE[dtype])
