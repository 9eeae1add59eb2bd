"""Ithaca's own step, batching included."""

from argparse import Namespace

import numpy as np
import transformers
from torch import Tensor

from ithaca.engine.config.load import load_config
from ithaca.engine.data import Sample
from ithaca.engine.job.job import Job
from ithaca.engine.runtime.setup import start_runtime
from ithaca.engine.runtime.trainer import Trainer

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
        piece.data.copy_(weights.pop(name)[piece.slices])

    def step(tokens: Tensor) -> tuple[float, float]:
        samples = [Sample(row, np.empty(0, np.int64)) for row in tokens.numpy()]
        totals = trainer.compute_gradients(trainer.batcher(samples, 0))
        trainer.update(LR, totals.grad_norm)
        return totals.loss, totals.grad_norm

    return step
