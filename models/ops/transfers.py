"""Copies to the device that do not make the host wait."""

import torch
from torch import Tensor


def copy_to(device: torch.device, x: Tensor) -> Tensor:
    return (x.pin_memory() if device.type == "cuda" else x).to(device, non_blocking=True)
