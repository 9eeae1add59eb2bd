"""Where a run's weights come from: its own checkpoint, an earlier run, pretrained weights, or the seed."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from ...models.random_weights import draw_weights
from ...parallel_state.errors import Refusal
from ...parallel_state.pieces import Piece
from ..checkpoint import Checkpoint, open_checkpoint
from ..checkpoint.manifest import TOKENIZER
from ..config.lora import LoraConfig
from ..config.schema import Config
from ..config.start_checks import check_init_lies_outside
from ..job.team import Team
from ..runtime.sharded_model import ShardedModel
from .base import Base, Opener, check_init_exists, holds_adapters
from .base_identity import identify_base
from .mathematics import check_same_shapes
from .megatron import is_megatron_checkpoint
from .optimizer_state import load_optimizer_state
from .stored_config import stored_model

_SET_BACK = "Set it back to resume, or choose another run.dir."
_EARLIER = "Name an earlier checkpoint, or go back to one with checkpoint.rollback_to; `ithaca checkpoints` lists them."


@dataclass(frozen=True)
class ResumeSource:
    config: Config
    checkpoint: Checkpoint | None = None
    resumes: bool = False
    open_other: Opener = open_checkpoint

    @classmethod
    def find(
        cls, config: Config, own: Checkpoint | None, open_other: Opener, way_out: str = _SET_BACK
    ) -> "ResumeSource":
        """A run's `own` checkpoint comes before `model.init`. A config that does not fit it is told the `way_out`."""
        init = config.model.init
        check_init_lies_outside(config)
        if own:
            _go_on_from(config, own, way_out)
            _check_adapters(config.lora, own, way_out)
            return cls(config, own, resumes=True, open_other=open_other)
        if not config.model.init_is_a_path:
            return cls(config)
        check_init_exists(config.model)
        if is_megatron_checkpoint(init):
            if config.model.init_keep:
                raise Refusal(f"model.init={init} is Megatron's, and gives weights alone. Remove model.init_keep.")
            return cls(config)
        earlier = open_other(init)
        _go_on_from(config, earlier, "A new stage keeps the model's shape: set it back.")
        if holds_adapters(earlier):
            _check_adapters(config.lora, earlier, "Set it back, or start from the folder that `ithaca export` writes.")
        elif config.lora.rank and "optimizer" in config.model.init_keep:
            raise Refusal(
                f"{earlier.path} has the optimizer's state for the whole model, and this stage trains adapters. "
                "Remove `optimizer` from model.init_keep."
            )
        return cls(config, earlier, open_other=open_other)

    @cached_property
    def base(self) -> Base:
        if self.resumes:
            return Base.of(self.config, self.open_other, adapters=self.checkpoint)
        return Base.of(self.config, self.open_other, named=self.checkpoint)

    @property
    def adapters(self) -> Checkpoint | None:
        return self.checkpoint if self.checkpoint and holds_adapters(self.checkpoint) else None

    def check_base(self, team: Team) -> dict[str, Any]:
        """All ranks call it before they load the weights. It returns the base's keys of a checkpoint's state."""
        return identify_base(self.base, self.adapters, team) if self.config.lora.rank else {}

    def load_weights(self, model: ShardedModel) -> None:
        if self.config.lora.rank:
            model.fill_frozen(self._fill_from_base)
        self.fill_weights(model.weight_pieces())

    def load_optimizer_state(self, pieces: dict[str, Piece]) -> None:
        assert self.checkpoint
        load_optimizer_state(self.checkpoint, pieces)

    def fill_weights(self, pieces: dict[str, Piece]) -> None:
        """Fills the weights that learn."""
        adapts = bool(self.config.lora.rank)
        grows = not (self.resumes or adapts) and self.base.added_rows
        if self.checkpoint and holds_adapters(self.checkpoint) == adapts and not grows:
            self.checkpoint.load({f"weights/{name}": piece for name, piece in pieces.items()})
            _check_finite(pieces, str(self.checkpoint.path), _EARLIER)
        elif adapts:
            draw_weights(pieces, self.config.params(), self.config.model, self.config.train.seed)
        else:
            self._fill_from_base(pieces)

    def _fill_from_base(self, pieces: dict[str, Piece]) -> None:
        base = self.base
        base.fill(pieces)
        if base.checkpoint:
            _check_finite(pieces, str(base.checkpoint.path), _EARLIER)
        else:
            _check_finite(pieces, base.setting, "Fetch or convert that model again, or choose another.")

    def describe(self) -> str:
        model = self.config.model
        if not self.checkpoint:
            sources = {"random": f"random, from seed {self.config.train.seed}", "pretrained": f"from {model.hf}"}
            return sources.get(model.init, f"from {model.init}")
        if self.resumes:
            return f"resumed from {self.checkpoint.path}"
        return f"a new stage from {self.checkpoint.path}, keeping its {' and '.join(['weights', *model.init_keep])}"


@torch.no_grad()
def _check_finite(pieces: dict[str, Piece], source: str, way_out: str) -> None:
    """A rank checks its own shards. Their extremes show any NaN or infinity, and take no memory to find."""
    extremes = {name: torch.stack(piece.data.aminmax()) for name, piece in pieces.items() if piece.data.numel()}
    if bad := [name for name, pair in extremes.items() if not pair.cpu().isfinite().all()]:
        names = ", ".join(bad[:3]) + " and others" * (len(bad) > 3)
        raise Refusal(f"{source} has weights that are not finite (NaN or infinite), in {names}. {way_out}")


def _go_on_from(config: Config, checkpoint: Checkpoint, way_out: str) -> None:
    """Checks the shapes, and takes this checkpoint's tokenizer: the one that `inherit` read may be set aside by now."""
    may_grow = not config.holds(checkpoint.path)
    check_same_shapes(config.model, stored_model(checkpoint)[0], str(checkpoint.path), way_out, may_grow)
    if config._stored_tokenizer and (folder := checkpoint.path / TOKENIZER).is_dir():
        config._stored_tokenizer = str(folder)


def _check_adapters(lora: LoraConfig, checkpoint: Checkpoint, way_out: str) -> None:
    stored = checkpoint.config.get("lora", {})
    pairs: dict[str, tuple[Any, Any]] = {"rank": (stored.get("rank", 0), lora.rank)}
    if lora.rank:  # Another alpha or base precision would silently change what the stored adapters compute.
        pairs |= {key: (stored.get(key), getattr(lora, key)) for key in ("alpha", "quantize")}
        pairs["targets"] = sorted(set(stored.get("targets", ()))), sorted(set(lora.targets))
    for key, (old, new) in pairs.items():
        if old != new:
            raise Refusal(f"lora.{key} is {new}, but {checkpoint.path} was trained with {old}. {way_out}")
