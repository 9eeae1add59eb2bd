"""What each of torch's operators reads, writes and computes on a GPU, and which layouts its kernel insists on."""

import math
from itertools import pairwise

import torch

from .device import DeviceError
from .trace import Work

NO_KERNEL = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize_", "set_", "_unsafe_view"),
    *("_reinterpret_tensor", "unsafe_split", "lift_fresh", "is_pinned", "is_same_size"),
}
SHAPE_ONLY = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
OVERWRITING = {"copy_", "_foreach_copy_", "zero_", "fill_", "normal_"}
# The left operand stands here.
MATMULS = {"mm": 0, "addmm": 1, "addmm_": 1, "bmm": 0, "baddbmm": 1, "baddbmm_": 1, "_scaled_mm": 0}
# These touch as many elements of their first argument as they give or take, however large it is.
SPARSE = {"gather": "result", "embedding": "result", "index": "result", "index_select": "result", "scatter_": "src"}
SPARSE |= {"index_copy_": "source", "index_add_": "source"}
ATTENTION = {
    "_flash_attention_forward": ("flash2", 4),
    "_flash_attention_backward": ("flash2", 8),
    "_scaled_dot_product_cudnn_attention": ("cudnn", 4),
    "_scaled_dot_product_cudnn_attention_backward": ("cudnn", 8),
}


def tensors_in(tree):
    if isinstance(tree, list | tuple):
        return [tensor for branch in tree for tensor in tensors_in(branch)]
    return [tree] if isinstance(tree, torch.Tensor) else []


def touched_bytes(tensors):
    """A broadcast dimension is read once."""
    sizes = (math.prod(n if step else min(n, 1) for n, step in zip(x.shape, x.stride(), strict=True)) for x in tensors)
    return sum(size * x.element_size() for size, x in zip(sizes, tensors, strict=True))


def accesses(func, args, kwargs, result):
    """The tensors that it reads, and those that it writes."""
    name, schema, reads, writes = func.overloadpacket.__name__, func._schema, [], []
    if name in NO_KERNEL or func.is_view or torch.Tag.inplace_view in func.tags:
        return [], []
    given = named_arguments(func, args, kwargs)
    for argument in schema.arguments:
        tensors = tensors_in(given.get(argument.name))
        is_written = bool(argument.alias_info and argument.alias_info.is_write)
        if name == "_fused_adamw_" and argument.name == "grads":  # it stores them only if it has scaled them
            is_written = given.get("grad_scale") is not None
        is_output = argument.kwarg_only or name in OVERWRITING or given.get("beta") == 0
        if argument.name == "self" and not is_written and given.get("beta") == 0:
            continue
        writes += tensors * is_written
        reads += tensors * (not (is_written and is_output) and name not in SHAPE_ONLY)
    return reads, writes + (tensors_in(result) if not any(each.alias_info for each in schema.returns) else [])


def named_arguments(func, args, kwargs):
    return {argument.name: value for argument, value in zip(func._schema.arguments, args, strict=False)} | kwargs


def work_of(func, args, kwargs, reads, writes, values_of):
    """`values_of` gives the numbers in a tensor that was copied from the host."""
    name, given = func.overloadpacket.__name__, named_arguments(func, args, kwargs)
    moved = touched_bytes([x for x in reads + writes if x.is_cuda])
    if name in MATMULS:
        left, right = args[MATMULS[name] :][:2]
        unit = {1: "fp8", 2: "bf16"}.get(left.element_size(), "fp32")
        return Work("matmul", moved, 2 * left.numel() * right.shape[-1], unit)
    if name in ("_grouped_mm", "_scaled_grouped_mm"):
        return grouped_work(args[0], args[1], values_of(given["offs"]), moved)
    if "_embedding_bag" in name:
        rows = len(given["indices"]) * given["weight"][0].nbytes
        return Work(bytes=rows + touched_bytes([given["indices"], given["offsets"], *writes]))
    if name in ATTENTION:
        kernel, flops = ATTENTION[name]
        q, k, window = given["query"], given["key"], given.get("window_size_left")
        causal = given.get("is_causal", False)
        if kernel == "cudnn":
            q, bounds = q[0].transpose(0, 1), [(0, q.shape[2]), (0, k.shape[2])]
        else:
            bounds = [values_of(given[side]) for side in ("cum_seq_q", "cum_seq_k")]
        return attention_work(kernel, flops, q, given["value"], reads + writes, bounds, causal, window)
    if name in SPARSE:
        others = [x for x in reads[1:] if x is not given.get("source")]
        passes = 3 if name == "index_add_" else 2
        return Work(bytes=touched_bytes(others) + passes * touched_bytes([given.get(SPARSE[name], writes[0])]))
    if name == "_fused_adamw_":
        for tensors in zip(*args[:4], strict=True):
            if not all(x.is_contiguous() and x.shape == tensors[0].shape for x in tensors):
                raise DeviceError("fused AdamW walks its tensors' memory side by side, so they must be contiguous")
    return Work(bytes=moved)


def grouped_work(left, right, ends, moved):
    """The kernel's own checks. Its groups cut the rows of `left`, or with two matrices the dimension that is summed."""
    cut = len(left) if right.dim() == 3 else left.shape[1]
    if ends[-1] != cut or ends != sorted(ends) or len(ends) >= 1024:
        raise DeviceError(f"a grouped matmul of {cut} rows has the groups {ends}")
    if any(1 not in x.stride()[-2:] or max(x.stride()[-2:]) * x.element_size() % 16 for x in (left, right)):
        raise DeviceError("a grouped matmul needs rows or columns that start at multiples of 16 bytes")
    if right.dim() == 2 and (left.stride(1) == 1 or right.stride(0) == 1):
        raise DeviceError("a grouped matmul that is cut along its operands' memory needs aligned groups")
    unit = {1: "grouped fp8", 2: "grouped bf16"}[left.element_size()]
    return Work("matmul", moved, 2 * left.numel() * right.shape[-1], unit)


def attention_work(kernel, flops_a_feature, q, v, tensors, bounds, causal, left):
    """Counted as MFU counts it: 4 FLOPs a pair and feature forward, and 8 backward."""
    if any(x.dim() > 2 and x.numel() and x.shape[-1] == q.shape[-1] and x.stride(-1) != 1 for x in tensors):
        raise DeviceError(f"{kernel} needs a last stride of 1")
    if v.shape[-1] != q.shape[-1] and kernel not in ("flash3", "flash4"):
        raise DeviceError(f"{kernel} needs values as wide as the keys")
    if q.dtype != torch.bfloat16 or bounds[0][-1] != len(q):
        raise DeviceError(f"{kernel} got {len(q)} queries in {q.dtype}, with bounds up to {bounds[0][-1]}")
    pairs = longest = 0
    for (first, last), (first_key, last_key) in zip(*map(pairwise, bounds), strict=True):
        keys = last_key - first_key
        aligned = torch.arange(keys - (last - first), keys)
        hidden = 0 if left is None or left < 0 else (aligned - left).clamp(min=0)
        seen = (aligned + 1 if causal else torch.full_like(aligned, keys)) - hidden
        pairs, longest = pairs + int(seen.clamp(min=0).sum()), max(longest, keys)
    flops = flops_a_feature * pairs * q.shape[1] * (q.shape[2] + v.shape[-1]) // 2
    return Work("attention", touched_bytes(tensors), flops, kernel, keys=longest)
