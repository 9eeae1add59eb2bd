"""A loop of one's own: `python examples/own_loop.py CONFIG [key=value ...]`, alone or under torchrun.

It holds back the embedding's gradient for the first steps, shows how far the final norm has moved at each validation,
and stops once the validation loss rises.
"""

import math
import sys
from pathlib import Path

from ithaca.engine import Run, load_config

EMBEDDING, NORM = "model.embed_tokens.weight", "model.norm.weight"
HELD_BACK_STEPS = 2

with Run(load_config(sys.argv[1], sys.argv[2:])) as run:
    first_norm, best_loss = run.weight(NORM), math.inf

    @run.on_gradients
    def hold_back_the_embedding(figures: dict) -> None:
        piece = run.gradient_pieces().get(EMBEDDING)  # In a pipeline, most ranks hold none of it.
        if piece and figures["step"] <= HELD_BACK_STEPS:
            piece.data.zero_()

    @run.on_save
    def announce(checkpoint: Path) -> None:
        if run.job.rank == 0:
            print(f"{checkpoint} is on disk")

    for metrics in run:
        if "valid_loss" in metrics:
            moved = (run.weight(NORM) - first_norm).abs().max()  # Every rank makes this call.
            if run.job.rank == 0:
                print(f"by step {run.step}, the final norm has moved by up to {moved:.4f}")
            if metrics["valid_loss"] > best_loss:
                break
            best_loss = metrics["valid_loss"]
