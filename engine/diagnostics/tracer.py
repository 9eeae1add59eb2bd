"""Follows the storages of fake tensors through a step, to find how many bytes are alive at once."""

import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...parallel_state.torch_private import DispatchMode, body_of, read_scalar, tree_flatten

_ALLOCATING = (torch.ops.aten.empty.memory_format, torch.ops.aten.empty_like.default)
_CONTIGUOUS = torch.ops.aten.contiguous.default  # It counts as a view, and inside an operator's body it arrives whole.
_KERNELS = "ithaca::gated_delta"  # Their bodies loop over the chunks, which would take hours.


class AgreeingPeers(DispatchMode):
    """Every number that the host reads is 1. A pipeline's ranks start with a vote, and fake ones send nothing."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return 1 if func is read_scalar else func(*args, **(kwargs or {}))


class Tracer(AgreeingPeers):
    """Fake tensors are all on the CPU. One is the host's if it is said to be, or is the target of an offload."""

    def __init__(self) -> None:
        super().__init__()
        self.device_peak = self.host_peak = 0
        self._storages: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        self._on_device: dict[int, int] = {}  # It holds each storage's bytes.
        self._on_host: dict[int, int] = {}
        self._device_bytes = 0
        self._resizable: set[int] = set()

    def add(self, tensors: Iterable[Tensor], on_host: bool = False) -> None:
        for tensor in tensors:
            key = self._note(tensor)
            self._resizable.add(key)
            if on_host and key in self._on_device:
                self._on_host[key] = self._on_device.pop(key)
                self._device_bytes -= self._on_host[key]
                self.host_peak = max(self.host_peak, sum(self._on_host.values()))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "ithaca" and not func.name().startswith(_KERNELS) and (body := body_of(func)):
            with self:  # Otherwise the gathered tokens and joined weights inside would go unseen.
                return body(*args, **(kwargs or {}))
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if func.namespace == "prim" or (func.is_view and func is not _CONTIGUOUS):
            return result
        written = (result, kwargs) if kwargs else result
        keys = [self._note(x) for x in tree_flatten(written)[0] if isinstance(x, Tensor) and not x.is_meta]
        if func in _ALLOCATING:  # Whose it is shows when it is written.
            self._resizable.update(keys)
        elif func is torch.ops.aten.copy_.default and args[2:] == (True,):  # Only offloading copies without blocking.
            self.add([args[0]], on_host=self._note(args[1]) in self._on_device)
        elif self._device_bytes > self.device_peak:
            for key in list(self._resizable):  # Gathered weights are freed with no operator.
                if (reference := self._storages.get(key)) and (storage := reference()) is not None:
                    self._resize(key, storage.nbytes())
            self.device_peak = max(self.device_peak, self._device_bytes)
        return result

    def _note(self, tensor: Tensor) -> int:
        storage = tensor.untyped_storage()
        if (key := id(storage)) not in self._storages:
            self._storages[key], self._on_device[key] = weakref.ref(storage, partial(self._forget, key)), 0
        self._resize(key, storage.nbytes())
        return key

    def _resize(self, key: int, size: int) -> None:
        if key in self._on_device:
            self._device_bytes += size - self._on_device[key]
            self._on_device[key] = size

    def _forget(self, key: int, _: object) -> None:
        self._device_bytes -= self._on_device.pop(key, 0)
        self._on_host.pop(key, None)
        self._resizable.discard(key)
        del self._storages[key]
