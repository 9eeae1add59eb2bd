"""Kernels for the gated delta rule behind one interface, and the choice among them."""

from collections.abc import Sequence

from ...ops.libraries import refusal
from .chunked import Chunked
from .fla import Fla
from .interface import DeltaInputs as DeltaInputs
from .interface import DeltaKernel, DeltaNeeds

DELTA_KERNELS = Fla(), Chunked()  # The faster comes first.


def delta_candidates(asked: str, needs: Sequence[DeltaNeeds]) -> list[DeltaKernel]:
    """Returns the one or more kernels that `kernels.linear_attention` allows and that can do all of the work."""
    if asked == "auto":
        return [kernel for kernel in DELTA_KERNELS if not (unfit_for(kernel, needs) or kernel.missing())]
    kernel = next(kernel for kernel in DELTA_KERNELS if kernel.key == asked)
    unfit, missing = unfit_for(kernel, needs), kernel.missing()
    if unfit or missing:
        raise refusal("linear_attention", asked, [unfit, missing], missing and kernel.install, "auto")
    return [kernel]


def unfit_for(kernel: DeltaKernel, needs: Sequence[DeltaNeeds]) -> str | None:
    return next(filter(None, map(kernel.unfit, needs)), None)
