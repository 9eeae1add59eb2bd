"""Whole runs on real ranks, without the launcher."""

import contextlib
import io
import json
from pathlib import Path

import numpy as np
import torch

from ithaca.engine.checkpoint import open_checkpoint
from ithaca.engine.config.load import config_from_dict
from ithaca.engine.data import write_indexed
from ithaca.engine.training.loop import train
from ithaca.parallel_state.pieces import Piece
from tests.oracle import MODEL, rank_job
from tests.ranks import run_ranks


def write_corpus(prefix, documents=40, seed=0):
    """By arithmetic alone, so that it is the same under any version of numpy."""
    lengths = [3 + (i * 37 + seed) % 50 for i in range(documents)]
    write_indexed(prefix, [(np.arange(n) ** 2 * (i + 1 + seed) + i) % 101 for i, n in enumerate(lengths)], np.uint16)
    return str(prefix)


def run_config(folder, name, **sections):
    if not (folder / "corpus.idx").exists():
        write_corpus(folder / "corpus")
    defaults = {
        "model": MODEL | {"initializer_range": 0.2},
        "data": {"train": str(folder / "corpus"), "seq_len": 32},
        "train": {"steps": 9, "global_batch": 4, "micro_batch": 2, "dtype": "fp32", "device": "cpu", "compile": False},
        "optimizer": {"lr": 1e-3, "warmup_steps": 4},
        "memory": {"mode": "fastest"},
        "run": {"dir": str(folder / name)},
    }
    for section, keys in sections.items():  # None takes a default of these tests away.
        for key in [key for key in defaults.get(section, {}) if keys.get(key, 0) is None]:
            del defaults[section][key]
            sections[section] = {name: value for name, value in sections[section].items() if name != key}
    return config_from_dict({key: defaults.get(key, {}) | sections.get(key, {}) for key in defaults | sections})


def rank_train(config):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        train(config, rank_job(config))
    return output.getvalue()


def run(folder, name, ranks=1, **sections):
    """What rank 0 printed."""
    config = run_config(folder, name, **sections)
    return run_ranks(ranks, rank_train, config, backend="nccl" if config.train.device == "cuda" else "gloo")[0]


def column(run_dir, key):
    return [json.loads(line).get(key) for line in Path(run_dir, "metrics.jsonl").read_text().splitlines()]


def stored(path):
    """All of a checkpoint's tensors, and its state."""
    checkpoint = open_checkpoint(path)
    tensors = {key: torch.empty(shape) for key, shape in checkpoint.shapes.items()}
    checkpoint.load({key: Piece.whole(tensor) for key, tensor in tensors.items()})
    return tensors, checkpoint.state
