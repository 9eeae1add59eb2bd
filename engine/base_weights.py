"""The weights that `model.init` names. A run with adapters reads them at every start, since it never stores them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
import xxhash
from pydantic import ValidationError

from ..models.hf_weights import read_hf_weights
from ..models.random_weights import draw_weights
from ..parallel_state.errors import Refusal
from ..parallel_state.pieces import Piece
from . import checkpoint as checkpoints
from .checkpoint import Checkpoint
from .config.schema import Config, ModelConfig

MOST_STAGES = 64
PROBED_ROWS = 4

Opener = Callable[[str], Checkpoint]


def holds_adapters(checkpoint: Checkpoint) -> bool:
    return any(".lora_A." in key for key in checkpoint.shapes)


def check_init_exists(model: ModelConfig) -> None:
    if model.init not in ("random", "pretrained") and not Path(model.init).exists():
        raise Refusal(f"model.init={model.init} does not exist. Give `random`, `pretrained`, or a run or checkpoint.")


def stored_model(checkpoint: Checkpoint) -> tuple[ModelConfig, int]:
    """With the seed of its random weights."""
    try:
        return ModelConfig(**checkpoint.config["model"]), int(checkpoint.config["train"]["seed"])
    except (ValidationError, LookupError, TypeError, ValueError):
        raise Refusal(f"{checkpoint.path} has no valid model in its config; choose another checkpoint.") from None


@dataclass(frozen=True)
class Base:
    model: ModelConfig
    seed: int
    checkpoint: Checkpoint | None = None

    @classmethod
    def of(cls, config: Config, open_other: Opener, named: Checkpoint | None = None) -> "Base":
        """`named` is what `model.init` names, if it is open. An adapter's checkpoint leads on to its own base."""
        model, seed = config.model, config.train.seed
        for _ in range(MOST_STAGES):
            check_init_exists(model)
            if model.init in ("random", "pretrained") or checkpoints.is_megatron_checkpoint(model.init):
                return cls(model, seed)
            checkpoint, named = named or open_other(model.init), None
            if not holds_adapters(checkpoint):
                return cls(model, seed, checkpoint)
            model, seed = stored_model(checkpoint)
        raise Refusal(f"model.init={config.model.init} leads through over {MOST_STAGES} adapters and to no base model.")

    def fill(self, pieces: dict[str, Piece]) -> None:
        model = self.model
        if self.checkpoint:
            self.checkpoint.load({f"weights/{name}": piece for name, piece in pieces.items()})
        elif model.init == "random":
            draw_weights(pieces, model, self.seed, model.init_depth_scaling)
        elif model.init == "pretrained":
            read_hf_weights(model.hf or "", pieces, model)
        else:
            checkpoints.read_megatron_weights(model.init, pieces, model)

    @cached_property
    def fingerprint(self) -> str:
        """Of a few rows from the first and the last layer: enough to tell one trained model from another."""
        shapes = list(self.model.projection_shapes().items())
        pieces = {
            name: Piece(torch.empty(min(rows, PROBED_ROWS), columns), (0, 0), (rows, columns))
            for name, (rows, columns) in shapes[:7] + shapes[-7:]
        }
        self.fill(pieces)
        return xxhash.xxh3_128_hexdigest(b"".join(piece.data.numpy().tobytes() for piece in pieces.values()))

    def check_under(self, adapters: Checkpoint) -> None:
        if adapters.state.get("base") != self.fingerprint:
            source = {"random": f"train.seed={self.seed}", "pretrained": f"model.hf={self.model.hf}"}
            raise Refusal(
                f"the adapters in {adapters.path} were trained on other weights than "
                f"{source.get(self.model.init, f'model.init={self.model.init}')} gives now. Name the model, or the "
                "one checkpoint, that they started from."
            )
