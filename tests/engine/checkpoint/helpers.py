import errno
import json
import math
import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import xxhash

from ithaca.engine.checkpoint import CheckpointStore, Record
from ithaca.engine.checkpoint.manifest import Manifest, write_manifest
from ithaca.engine.config.schema import Config
from ithaca.parallel_state.pieces import Piece

MODEL = {
    "model_type": "qwen2",
    "vocab_size": 11,
    "hidden_size": 8,
    "intermediate_size": 7,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
}


def config_for(run, model=MODEL, data=None, **checkpoint):
    return Config(model=model, data=data or {}, run={"dir": str(run)}, checkpoint={"every": 1} | checkpoint)


class Store(CheckpointStore):
    """Saves with its config, as a run does."""

    def __init__(self, config, note=print, tick=lambda: None):
        super().__init__(config.checkpoint, Path(config.run.dir), note, timedelta(seconds=120), tick)
        self.config = config

    def save(self, step, pieces, state):
        return super().save(step, pieces, Record.of(self.config, state))


def store_for(run, notes=None, **settings):
    note = (notes if notes is not None else []).append
    return Store(config_for(run, **settings), note)


def tensors_at(step):
    """Weights and both moments, in which no element occurs twice, within a step or between steps."""
    tensors, first = {}, 10_000 * step
    for kind in ("weights", "exp_avg", "exp_avg_sq"):
        for name, shape in config_for("unused").model.parameter_shapes().items():
            tensors[f"{kind}/{name}"] = torch.arange(first, first + math.prod(shape), dtype=torch.float32).view(shape)
            first += math.prod(shape)
    return tensors


def cut(tensors, tp=1, pp=1, replicas=1, rank=None, world=None):
    """One rank's pieces, uneven and some empty, with the norms held by all ranks of a tensor-parallel group."""
    rank, world = (dist.get_rank(), dist.get_world_size()) if rank is None else (rank, world)
    dp, pieces = world // (tp * pp * replicas), {}
    for key, tensor in tensors.items():
        if pp > 1 and (".layers.1." in key or "lm_head" in key) != (rank >= world // 2):
            continue
        data, offset = tensor, [0] * tensor.dim()
        tp_split = [] if "norm" in key else [(int("o_proj.weight" in key or "down_proj.weight" in key), tp, rank % tp)]
        for axis, parts, index in [*tp_split, (0, dp, rank // tp % dp)]:
            size = -(-data.shape[axis] // parts)
            start = min(size * index, data.shape[axis])
            data = data.narrow(axis, start, min(size, data.shape[axis] - start))
            offset[axis] += start
        pieces[key] = Piece(data, tuple(offset), tuple(tensor.shape))
    return pieces


def blank(pieces):
    return {key: Piece(torch.full_like(p.data, math.nan), p.offset, p.full_shape) for key, p in pieces.items()}


def assert_holds(checkpoint, tensors, **layout):
    expected = cut(tensors, **(layout or {"rank": 0, "world": 1}))
    checkpoint.load(loaded := blank(expected))
    for key, piece in loaded.items():
        assert torch.equal(piece.data, tensors[key][piece.slices]), key


def save_steps(run, steps, layout=None, **settings):
    with store_for(run, **settings) as store:
        store.resume_point()
        store.roll_back()
        for step in steps:
            store.save(step, cut(tensors_at(step), **(layout or {})), {"samples": 8 * step, "dtype": "fp32"})


def resume(run, **settings):
    """The step that a job would go on from, with its values checked, and the notes that it would show."""
    notes = []
    with store_for(run, notes, **settings) as store:
        if (checkpoint := store.resume_point()) is None:
            return None, notes
        store.roll_back()
        assert_holds(checkpoint, tensors_at(checkpoint.step))
        assert checkpoint.state["samples"] == 8 * checkpoint.step
        return checkpoint.step, notes


def steps_in(run):
    """Those with a manifest. It uses none of Ithaca's code."""
    manifests = Path(run).glob("checkpoints/step-*/manifest.json")
    return sorted(int(path.parent.name.removeprefix("step-")) for path in manifests if path.stat().st_size)


def shard(checkpoint, rank=0):
    (path,) = Path(checkpoint).glob(f"shard-{rank:05d}-*.bin")
    return path


def flip(path, position=None):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if position is None else position] ^= 0x02
    path.write_bytes(content)


def reseal(folder, **changes):
    """Makes all checksums right again, as a forger would."""
    fields = json.loads((folder / "manifest.json").read_text())
    del fields["checksum"]
    for name in fields["files"]:
        content = (folder / name).read_bytes()
        fields["files"][name] = [len(content), xxhash.xxh3_64_hexdigest(content)]
    (folder / "manifest.json").unlink()
    write_manifest(folder, Manifest(**fields | changes))


def files_under(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def act_as_a_mounted_bucket(folder):
    """Below it, nothing can be renamed, linked, appended to or changed in place. It lasts: use a child process."""

    def hook(event, args):
        if args and str(args[0]).startswith(str(folder)):
            if event in ("os.rename", "os.link", "os.symlink", "os.truncate", "os.utime"):
                raise OSError(errno.ENOSYS, "Function not implemented")
            if event == "open" and args[2] & (os.O_RDWR | os.O_APPEND):
                raise OSError(errno.EPERM, "Operation not permitted")

    sys.addaudithook(hook)


HARMS = {"flipped": flip, "truncated": lambda path: os.truncate(path, path.stat().st_size - 1), "missing": Path.unlink}
