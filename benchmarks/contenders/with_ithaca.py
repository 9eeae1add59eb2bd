"""Ithaca's own step, batching included."""

import tempfile
from argparse import Namespace

import numpy as np
import transformers

from ithaca.engine.config.load import load_config
from ithaca.engine.data import Sample
from ithaca.engine.job.job import Job
from ithaca.engine.runtime.setup import start_runtime
from ithaca.engine.runtime.trainer import Trainer
from ithaca.models.hf_weights import HfWeights

from ..corpora import Rows
from .common import CLIP, LR, Step, build_hf_model


def ithaca(args: Namespace, hf_config: transformers.PretrainedConfig) -> Step:
    settings = {
        "model.hf": args.folder,
        "data.seq_len": args.seq_len,
        "train.global_batch": args.global_batch,
        "train.micro_batch": args.micro_batch,
        "train.dtype": args.dtype,
        "train.compile": args.compile,
        "optimizer.clip_grad": CLIP,
    }
    config = load_config("tiny", [f"{key}={value}" for key, value in settings.items()] + args.set)
    with tempfile.TemporaryDirectory() as folder:  # Ithaca stores some weights in another order than Transformers.
        build_hf_model(args, hf_config).save_pretrained(folder)
        trainer = Trainer(config, start_runtime(config, Job(args.device)))
        HfWeights(folder, type(config.model)).read(trainer.weight_pieces(), config.model)

    def step(rows: Rows) -> tuple[float, float]:
        samples = samples_of(rows)
        totals = trainer.compute_gradients(trainer.batcher(samples, 0))
        trainer.update(LR, totals.grad_norm)
        return totals.loss, totals.grad_norm

    return step


def samples_of(rows: Rows) -> list[Sample]:
    return [
        Sample(
            tokens.numpy(),
            np.empty(0, np.int64) if rows.starts is None else np.flatnonzero(rows.starts[i]),
            None if rows.learned is None else rows.learned[i].numpy(),
        )
        for i, tokens in enumerate(rows.tokens)
    ]
