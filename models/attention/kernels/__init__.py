"""Attention kernels behind one interface, and the choice among them."""

from ...ops.libraries import capability, refusal
from .cudnn import LEAST_SCORES, Cudnn
from .dense import CpuFlash, Matmuls
from .flash import CudaFlash, Flash2, Flash3, Flash4
from .interface import Gradients as Gradients
from .interface import Kernel, Needs

KERNELS = Flash2(), CudaFlash(), Cudnn(least_scores=LEAST_SCORES), Flash3(), Flash4(), CpuFlash(), Matmuls()
# What has code of its own for a generation of GPUs, fastest first. The others follow in the order above.
_AHEAD = {9: ["flash3", "flash4", "cudnn"], 10: ["flash4", "cudnn"], 11: ["flash4", "cudnn"]}


def candidates(asked: str, needs: Needs) -> list[Kernel]:
    """Returns the one or more kernels that `kernels.attention` allows and that can do the work, fastest first."""
    by_key = {kernel.key: kernel for kernel in KERNELS}
    if asked == "auto":
        order = dict.fromkeys([*_AHEAD.get(capability(needs.device)[0], []), *by_key])
        return [by_key[key] for key in order if not (by_key[key].unfit(needs) or by_key[key].missing())]
    kernel = by_key[asked]
    unfit, missing = kernel.unfit(needs), kernel.missing()
    if unfit or missing:
        raise refusal("attention", asked, [unfit, missing], missing and kernel.install, "auto")
    return [kernel]


def faster_kernel(kernel: Kernel, needs: Needs) -> Kernel | None:
    """Returns FlashAttention 4, installed or not, if it has code for this GPU and `kernel` uses FlashAttention 2."""
    on_newer_gpu = capability(needs.device)[0] in _AHEAD
    if on_newer_gpu and isinstance(kernel, Cudnn | Flash2 | CudaFlash) and not Flash4().unfit(needs):
        return Flash4()
    return None


def choose_kernel(asked: str, needs: Needs) -> Kernel:
    return candidates(asked, needs)[0]
