"""RMSNorm, by torch or by NVIDIA's apex."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .libraries import INSTALL_APEX, apex_problem, gpu_problem, interface_problem, refusal


def choose_norm(asked: str, device: torch.device) -> str:
    if asked == "apex":
        # Only a version with this operator can stand in a compiled region.
        missing = apex_problem() or interface_problem(
            "apex.normalization.fused_layer_norm", ["fused_rms_norm_affine_fwd"]
        )
        if (unfit := gpu_problem(device)) or missing:
            raise refusal("norm", asked, [unfit, missing], missing and INSTALL_APEX, "torch")
    return asked


def rms_norm(x: Tensor, weight: Tensor, eps: float, backend: str = "torch") -> Tensor:
    """Normalises the last dimension."""
    if backend == "torch" or not x.numel():  # An empty grid is beyond apex.
        return F.rms_norm(x, weight.shape, weight, eps)
    from apex.normalization.fused_layer_norm import fused_rms_norm_affine  # pyright: ignore[reportMissingImports]

    return fused_rms_norm_affine(x.contiguous(), weight.to(x.dtype), list(weight.shape), eps)
