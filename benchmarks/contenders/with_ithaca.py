"""Ithaca's own step, batching included."""

from argparse import Namespace

import numpy as np
import transformers

from ithaca.engine.config.load import load_config
from ithaca.engine.data import Sample
from ithaca.engine.job.job import Job
from ithaca.engine.runtime.setup import start_runtime
from ithaca.engine.runtime.trainer import Trainer
from ithaca.parallel_state.layout import within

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
    weights = build_hf_model(args, hf_config).state_dict()
    trainer = Trainer(config, start_runtime(config, Job(args.device)))
    for name, piece in trainer.weight_pieces().items():
        part, tensor = config.model.hf_weight(name, trainer.params[name]), weights.pop(name)
        for own, theirs in part.find(piece.ranges):  # Ithaca stores some weights in another order.
            values = tensor[tuple(slice(span.start, span.stop) for span in theirs)]
            piece.data[tuple(map(within, own, piece.ranges))] = values.mT if part.is_transposed else values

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
