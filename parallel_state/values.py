"""Collectives of Python values. They travel as JSON: torch's `*_object` collectives run whatever pickle arrives.

A value is made of None, bools, numbers, strings, bytes, paths, tensors, lists, tuples, sets and dicts.
"""

import base64
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor

# Every JSON object has one key, which names one of these. Nothing else can be built from what a peer sends.
_BUILDERS: dict[str, Callable[[Any], Any]] = {
    "dict": dict,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "path": Path,
    "bytes": base64.b64decode,
    "tensor": lambda content: safetensors.torch.load(content)["tensor"],
}


def encode(value: Any) -> bytes:
    return json.dumps(_tagged(value), separators=(",", ":")).encode()


def decode(content: bytes) -> Any:
    return json.loads(content, object_hook=_built)


def all_gather_bytes(own: bytes, group: dist.ProcessGroup) -> list[bytes]:
    """Returns each rank's bytes, over a gloo group."""
    sizes = _all_sizes(own, group)
    parts = [_room(max(sizes)) for _ in sizes]
    dist.all_gather(parts, _padded(own, max(sizes)), group)
    return list(map(_unpadded, parts, sizes))


def gather_bytes(own: bytes, group: dist.ProcessGroup) -> list[bytes]:
    """The gloo group's first rank gets each rank's bytes, and the others get an empty list.

    They go unpadded, since one long content among thousands would otherwise fill the first rank's memory.
    """
    sizes = torch.zeros(group.size() if group.rank() == 0 else 0, 1, dtype=torch.int64, device="cpu")
    dist.gather(torch.tensor([len(own)], device="cpu"), list(sizes) or None, group=group, group_dst=0)
    if group.rank() == 0:
        return [own, *(_receive(size, group, rank) for rank, size in enumerate(sizes.flatten().tolist()) if rank)]
    _send(own, group, 0)
    return []


def scatter_bytes(contents: Sequence[bytes], group: dist.ProcessGroup) -> bytes:
    """Each rank gets its own of the `contents` that the gloo group's first rank gives. The others give none."""
    sizes = torch.tensor([[len(content)] for content in contents], dtype=torch.int64, device="cpu")
    dist.scatter(size := torch.zeros(1, dtype=torch.int64, device="cpu"), list(sizes) or None, group=group, group_src=0)
    if group.rank():
        return _receive(int(size), group, 0)
    for rank in range(1, group.size()):
        _send(contents[rank], group, rank)
    return contents[0]


def broadcast_bytes(own: bytes, group: dist.ProcessGroup, source: int = 0, device: torch.device | str = "cpu") -> bytes:
    """Returns the bytes of the group's rank `source`. They pass through `device`, which for NCCL is the rank's GPU."""
    size = torch.tensor([len(own)], device=device)
    dist.broadcast(size, group=group, group_src=source)
    if not size:
        return b""
    content = _padded(own if group.rank() == source else b"", int(size)).to(device)
    dist.broadcast(content, group=group, group_src=source)
    return content.cpu().numpy().tobytes()


def _tagged(value: Any) -> Any:
    kind = type(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if kind is list:
        return [_tagged(each) for each in value]
    if kind in (tuple, set, frozenset):
        return {kind.__name__: [_tagged(each) for each in value]}
    if kind is dict:
        return {"dict": [[_tagged(key), _tagged(each)] for key, each in value.items()]}
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, Path):
        return {"path": str(value)}
    if isinstance(value, Tensor):
        return {"tensor": _tagged(safetensors.torch.save({"tensor": value.detach().cpu().contiguous()}))}
    raise TypeError(f"a {kind.__name__} cannot be sent to another rank; send its fields as a tuple or a dict")


def _built(tagged: dict[str, Any]) -> Any:
    ((tag, content),) = tagged.items()
    return _BUILDERS[tag](content)


def _all_sizes(own: bytes, group: dist.ProcessGroup) -> list[int]:
    sizes = torch.zeros(group.size(), 1, dtype=torch.int64, device="cpu")
    dist.all_gather(list(sizes), torch.tensor([len(own)], device="cpu"), group)
    return sizes.flatten().tolist()


def _send(content: bytes, group: dist.ProcessGroup, rank: int) -> None:
    if content:
        dist.send(_padded(content, len(content)), group=group, group_dst=rank)


def _receive(size: int, group: dist.ProcessGroup, rank: int) -> bytes:
    if not size:
        return b""
    dist.recv(part := _room(size), group=group, group_src=rank)
    return _unpadded(part, size)


def _room(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")


def _padded(content: bytes, size: int) -> Tensor:
    return torch.frombuffer(bytearray(content.ljust(size)), dtype=torch.uint8)


def _unpadded(part: Tensor, size: int) -> bytes:
    return part.numpy()[:size].tobytes()
