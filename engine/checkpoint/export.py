"""Exports a checkpoint's weights. One process does it, a few rows at a time."""

import os
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path

import torch

from ...parallel_state.errors import Failure, Refusal
from .export_hf import write_hf
from .export_megatron import write_megatron
from .export_peft import write_peft
from .files import flush, rename
from .merged import Merged
from .reader import Checkpoint, open_checkpoint
from .weights import Weights, run_config

_WRITERS = {"hf": write_hf, "megatron": write_megatron, "peft": write_peft}
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_DTYPES |= {str(dtype).removeprefix("torch."): dtype for dtype in _DTYPES.values()}


def export(source: Path, out_dir: Path, format: str, dtype: str | None, note: Callable[[str], None]) -> Checkpoint:
    """`out_dir` appears whole or not at all. Returns the checkpoint that was exported."""
    if format.lower() not in _WRITERS:
        raise Refusal(f"--format {format} is unknown; use hf, megatron or peft")
    if dtype is not None and dtype.lower() not in _DTYPES:
        raise Refusal(f"--dtype {dtype} is unknown; use fp32, bf16 or fp16")
    target = Path(os.path.realpath(out_dir.expanduser()))
    scratch = target.with_name(f".{target.name[:100]}.partial-{uuid.uuid4().hex[:8]}") if target.name else target
    try:
        _check_free(target, out_dir)
        checkpoint = open_checkpoint(source, note)
        weights = _weights(checkpoint, format.lower(), _dtype(checkpoint, dtype))
        try:
            scratch.mkdir(parents=True)
        except OSError as error:
            raise Refusal(f"{out_dir} cannot be made: {error.strerror}; choose a folder that can be written") from None
        try:
            _WRITERS[format.lower()](weights, scratch, note)
            flush(scratch)
            rename(scratch, target)  # this fails if files have appeared there in the meantime
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    except OSError as error:
        raise Failure(f"{out_dir} could not be written: {error.strerror or error}; check its disk") from error
    return checkpoint


def _check_free(target: Path, as_given: Path) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise Refusal(f"{as_given} exists and is not an empty folder; choose another OUT_DIR, or remove it")
    if target.is_mount() or target == Path.cwd():
        raise Refusal(f"{as_given} is a mount point or the working directory, which must stay; name a folder in it")


def _weights(checkpoint: Checkpoint, format: str, dtype: torch.dtype) -> Weights:
    config = run_config(checkpoint)
    if format == "peft" and not config.lora.rank:
        raise Refusal(f"--format peft is for adapters, and {checkpoint.path} has lora.rank=0; use hf or megatron")
    if format == "peft" or not config.lora.rank:
        return Weights(checkpoint, config, dtype)
    return Merged(checkpoint, config, dtype, base_dtype=_dtype(checkpoint, None))


def _dtype(checkpoint: Checkpoint, asked: str | None) -> torch.dtype:
    if (name := str(asked or checkpoint.state.get("dtype")).lower()) not in _DTYPES:
        raise Refusal(f"{checkpoint.path} does not record the run's dtype; give --dtype fp32 or --dtype bf16")
    return _DTYPES[name]
