"""The one way in which a function of the step is compiled."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import ParamSpec, TypeVar

import torch

from ...parallel_state.torch_private import allow_any_length, allow_compiled_variants, compile_through_autograd

P = ParamSpec("P")
R = TypeVar("R")


@cache
def compiled(function: Callable[P, R], collectives: bool = False) -> Callable[P, R]:
    """One compiled function serves every block. A graph break is an error.

    Each shape gets code of its own. Code for any shape keeps the launch that suited the first, so a reduction that was
    compiled for a self-test would use a handful of a GPU's multiprocessors.

    The compiler sorts independent operators, such as the adapters' matmuls, by their sizes. Those differ between ranks
    where tp does not divide the heads, so with `collectives` inside it must leave them as they are written.
    """
    allow_compiled_variants(256)  # An evaluation has shapes of its own for each length.
    compile_through_autograd()
    return torch.compile(function, fullgraph=True, dynamic=False, options={"reorder_for_peak_memory": not collectives})


def compiled_if(compile: bool, function: Callable[P, R]) -> Callable[P, R]:
    return compiled(function) if compile else function


def on_any_rows(
    function: Callable[..., R], *tensors: torch.Tensor, compile: bool, usual_rows: int | None = None, **settings: object
) -> R:
    """Calls a function that takes each row by itself, where the number of rows depends on the data.

    One that also sums over the rows needs `usual_rows`, or its launch would suit the first call, however short.
    """
    if not compile or len(tensors[0]) < 2:
        return function(*tensors, **settings)
    tensors = tuple(x.detach() for x in tensors)
    for x in tensors:
        allow_any_length(x, usual_rows)
    return compiled(function)(*tensors, **settings)


def backward_in_this_thread() -> AbstractContextManager[None]:
    """Recomputation and FP8's casts compile in the backward pass, and the compiler's settings are a thread's own."""
    return torch.autograd.set_multithreading_enabled(False)
