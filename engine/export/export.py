"""Exports a checkpoint's weights. One process does it, a few rows at a time."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

import torch

from ...parallel_state.errors import Failure, Refusal
from ..checkpoint.files import CorruptCheckpoint
from ..checkpoint.pins import pinned
from ..checkpoint.reader import Checkpoint, glance_at, open_checkpoint
from ..storage.locations import Location
from ..watch.divergence import check_not_diverging, divergence_warnings
from ..weights.base import Base, Opener
from ..weights.megatron import check_megatron_has
from ..weights.stored_config import run_config
from .average import last_checkpoints, open_earlier
from .destination import free_target, whole_or_absent
from .hf import write_hf
from .megatron import write_megatron
from .peft import write_peft
from .tokenizer import write_tokenizer
from .weights import DTYPES, ExportedWeights, JoinedAdapters, Merged, run_dtype

_FORMATS = ("hf", "hf-fused", "megatron", "peft")


class Exported(NamedTuple):
    path: Location  # This and the step are those of the newest checkpoint that went in.
    step: int
    earlier_steps: list[int]

    def __str__(self) -> str:
        if not self.earlier_steps:
            return f"step {self.step} from {self.path}"
        return f"the mean of steps {', '.join(map(str, self.earlier_steps))} and {self.step} from {self.path.parent}"


def export(
    source: Location,
    out_dir: Location,
    format: str,
    dtype: str | None,
    note: Callable[[str], None],
    tokenizer: str | None = None,
    average: int = 1,
) -> Exported:
    """Writes the mean of the last `average` checkpoints up to `source`. `out_dir` appears whole or not at all."""
    if average < 1:
        raise Refusal(f"--average {average} is no number of checkpoints; give 2 or more, or leave it out")
    if (format := format.lower()) not in _FORMATS:
        raise Refusal(f"--format {format} is unknown; use hf, hf-fused, megatron or peft")
    if dtype is not None and dtype.lower() not in DTYPES:
        raise Refusal(f"--dtype {dtype} is unknown; use fp32, bf16 or fp16")
    try:
        target = free_target(out_dir)
        with ExitStack() as pins:
            open_pinned = partial(_open_pinned, pins=pins, note=note)
            check_format(format, source)
            for path in last_checkpoints(source, average) if average > 1 else ():
                pins.enter_context(pinned(path, "an export"))  # The run may save while its newest is verified.
            checkpoint = open_pinned(str(source))
            check_not_diverging(checkpoint.state, checkpoint.path, source)
            for warning in divergence_warnings(checkpoint.state, checkpoint.path):
                note(warning)
            earlier = open_earlier(checkpoint, average, open_pinned, note) if average > 1 else []
            weights = _weights(checkpoint, earlier, format, DTYPES[dtype.lower()] if dtype else None, open_pinned)
            with whole_or_absent(target, out_dir) as folders:
                token_ids = write_tokenizer(checkpoint, folders.small, note, tokenizer)
                if format in ("hf", "hf-fused"):
                    write_hf(weights, folders, token_ids, note, fused=format == "hf-fused")
                elif format == "megatron":
                    write_megatron(weights, folders)
                else:
                    base = Base.of(weights.config, open_pinned, adapters=checkpoint)
                    write_peft(weights, base, folders, target, token_ids, note)
    except OSError as error:
        raise Failure(f"{out_dir} could not be written: {error.strerror or error}; check its storage") from error
    return Exported(checkpoint.path, checkpoint.step, [each.step for each in earlier])


def check_format(format: str, source: Location) -> None:
    """Refuses a format that cannot hold the model, without the long wait for a checkpoint to be verified."""
    with suppress(CorruptCheckpoint):  # Opening the checkpoint says what is wrong with it.
        if format == "megatron":
            check_megatron_has(run_config(glance_at(source)).model, "Use --format hf.")
        elif format == "peft" and not run_config(checkpoint := glance_at(source)).lora.rank:
            raise Refusal(f"--format peft is for adapters, and {checkpoint.path} has lora.rank=0; use hf or megatron")


def _open_pinned(path: str, pins: ExitStack, note: Callable[[str], None]) -> Checkpoint:
    """A run that goes on does not prune it until `pins` is closed."""
    pins.enter_context(pinned(path, "an export"))
    checkpoint = open_checkpoint(path, note)
    pins.enter_context(pinned(checkpoint.path, "an export"))  # It need not be the run's newest.
    return checkpoint


def _weights(
    checkpoint: Checkpoint, earlier: list[Checkpoint], format: str, dtype: torch.dtype | None, open_base: Opener
) -> ExportedWeights:
    config = run_config(checkpoint)
    if format == "peft":
        return JoinedAdapters(checkpoint, dtype or run_dtype(checkpoint), earlier)
    if not config.lora.rank:
        return ExportedWeights(checkpoint, dtype or run_dtype(checkpoint), earlier)
    # An update is often smaller than the step from a weight to its neighbour in bf16, which would round it away.
    return Merged(checkpoint, dtype or torch.float32, Base.of(config, open_base, adapters=checkpoint), earlier)
