"""The weights that `model.init` names. A run with adapters reads them at every start, since it never stores them."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from ...models.hf_config import read_hf_config
from ...models.hf_weights import HfWeights
from ...models.random_weights import draw_weights
from ...models.spec import EMBEDDING, HEAD
from ...parallel_state.errors import Failure, Refusal
from ...parallel_state.pieces import Piece
from ..checkpoint import Checkpoint, glance_at
from ..checkpoint.files import explained
from ..checkpoint.folder import folder_of
from ..checkpoint.pins import pin
from ..config.model import ModelConfig
from ..config.schema import Config
from ..storage.checkpoints import step_name
from ..storage.locations import in_bucket, lies_in, locate
from .megatron import MegatronWeights, is_megatron_checkpoint
from .stored_config import stored_model

MOST_STAGES = 64
AVERAGED_ROWS = 8192  # This many are read at a time.

Opener = Callable[[str], Checkpoint]


def holds_adapters(checkpoint: Checkpoint) -> bool:
    return any(".lora_A." in key for key in checkpoint.shapes)


def check_init_exists(model: ModelConfig) -> None:
    if not model.init_is_a_path:
        return
    with explained(f"model.init={model.init} cannot be read", "Check its permissions and its storage", Refusal):
        if not (path := locate(model.init)).exists():
            raise Refusal(f"model.init={path} does not exist. Give `random`, `pretrained`, or a run or checkpoint.")
        if (path / "config.json").exists() and any(each.suffix == ".safetensors" for each in path.iterdir()):
            how = (
                "Copy it to a folder, and give that as model.hf=FOLDER"
                if in_bucket(path)
                else f"Give it as model.hf={path}"
            )
            raise Refusal(f"model.init={path} is a Hugging Face model. {how} model.init=pretrained.")


def base_step(adapters: Checkpoint | None) -> int | None:
    return step if adapters and isinstance(step := adapters.state.get("base_step"), int) else None


def _open_as_it_was(init: str, adapters: Checkpoint | None, open_other: Opener) -> Checkpoint:
    """A run stands for its newest checkpoint, but under adapters for the one that they started from."""
    step = base_step(adapters)
    if step is not None and (path := folder_of(init).path / step_name(step)).is_dir():
        checkpoint = open_other(str(path))
        if not holds_adapters(checkpoint):  # The step is the base's, and means nothing in a stage between.
            return checkpoint
    return open_other(init)


def pin_for_earlier_adapters(run_dir: Path) -> None:
    """Adapters of format 1 left no pin on their base. This makes up for that, for the runs beside `run_dir`."""
    for other in run_dir.resolve().parent.glob("*/checkpoints"):
        with suppress(Failure):
            step = base_step(adapters := glance_at(other))
            if step is not None and lies_in(stored_model(adapters)[0].init, run_dir):
                pin(folder_of(run_dir).path / step_name(step), other.parent)


@dataclass(frozen=True)
class Base:
    model: ModelConfig
    seed: int
    checkpoint: Checkpoint | None = None
    is_frozen: bool = False
    is_under_adapters: bool = False  # They are trained already, and `identify_base` says whether this is their base.

    @classmethod
    def of(
        cls, config: Config, open_other: Opener, *, named: Checkpoint | None = None, adapters: Checkpoint | None = None
    ) -> "Base":
        """`named` is what `model.init` names, if it is open, and `adapters` is the run's own checkpoint.

        An adapter's checkpoint in `model.init` leads on to its own base.
        """
        model, seed, is_frozen = config.model, config.train.seed, bool(config.lora.rank)
        for _ in range(MOST_STAGES):
            check_init_exists(model)
            if not model.init_is_a_path or is_megatron_checkpoint(model.init):
                return cls(model, seed, None, is_frozen, bool(adapters))
            checkpoint, named = named or _open_as_it_was(model.init, adapters, open_other), None
            if not holds_adapters(checkpoint):
                return cls(model, seed, checkpoint, is_frozen, bool(adapters))
            (model, seed), adapters = stored_model(checkpoint), checkpoint
            if model.vocab_size < config.model.vocab_size:
                raise Refusal(
                    f"{checkpoint.path} holds adapters, whose frozen base cannot gain tokens. Merge them with `ithaca "
                    "export`, and start with model.hf=OUT_DIR model.init=pretrained lora.rank=0."
                )
        raise Refusal(f"model.init={config.model.init} leads through over {MOST_STAGES} adapters and to no base model.")

    @property
    def setting(self) -> str:
        """Returns the key that chooses these weights, with its value."""
        keys = {"random": f"train.seed={self.seed}", "pretrained": f"model.hf={self.model.hf}"}
        return keys.get(self.model.init, f"model.init={self.model.init}")

    @cached_property
    def added_rows(self) -> int:
        """Tells how far `model.vocab_size` exceeds the stored embedding."""
        model, stored = self.model, None
        if self.checkpoint:
            stored = self.checkpoint.shapes.get(f"weights/{EMBEDDING}", (None,))[0]
        elif model.init != "random":
            stored = self._files.vocab_size
        return max(0, model.vocab_size - (stored or model.vocab_size))

    @torch.no_grad()
    def fill(self, pieces: dict[str, Piece]) -> None:
        """A token that the stored weights lack starts at the mean of the others, as in Transformers."""
        if refusal := self._dropped_layers:
            raise refusal
        if not self.added_rows:
            return self._read(pieces)
        known = self.model.vocab_size - self.added_rows
        self._check_growth(known)
        stored = replace(self, model=self.model.model_copy(update={"vocab_size": known}))
        stored._read({name: piece for name, piece in pieces.items() if name not in (EMBEDDING, HEAD)})
        for name in pieces.keys() & {EMBEDDING, HEAD}:
            piece = pieces[name]
            old = max(0, known - piece.offset[0])
            stored._read({name: Piece(piece.data[:old], piece.offset, (known, self.model.hidden_size))})
            if piece.data[old:].numel():
                piece.data[old:].copy_(stored._mean_row(name)[piece.slices[1]])

    @cached_property
    def _files(self) -> HfWeights | MegatronWeights:
        """This is cached, since it lists every tensor and a checksum or an export calls `fill` thousands of times."""
        model = self.model
        return HfWeights(model.hf or "", type(model)) if model.init == "pretrained" else MegatronWeights(model.init)

    @cached_property
    def _dropped_layers(self) -> Refusal | None:
        """A cut that `config.json` itself makes may be a slip, and nothing else would show it."""
        model, layers, declared = self.model, self.model.num_hidden_layers, None
        if model.init != "pretrained" or self.is_under_adapters or "num_hidden_layers" in model.override:
            return None
        if not isinstance(self._files, HfWeights) or (stored := self._files.layers) <= layers:
            return None
        with suppress(Refusal):
            declared = read_hf_config(model.hf or "")["num_hidden_layers"]
        if declared == stored:
            return None
        return Refusal(
            f"the weights of model.hf={model.hf} have {stored} layers, and the model would drop all but {layers}. "
            f"On the command line, give model.num_hidden_layers={stored}, or ={layers} to cut them."
        )

    def _check_growth(self, known: int) -> None:
        grows = f"model.vocab_size={self.model.vocab_size} adds {self.added_rows:,} tokens to the weights' {known:,}"
        if self.is_frozen:
            raise Refusal(
                f"{grows}, but adapters leave the embedding and the head frozen, so those could not be learned. Set "
                f"lora.rank=0 model.grow_vocab=mean, or use a tokenizer without them and model.vocab_size={known}."
            )
        if not self.model.grow_vocab:
            raise Refusal(f"{grows}. To start them at the mean of the others, set model.grow_vocab=mean.")

    def _mean_row(self, name: str) -> torch.Tensor:
        rows, width = self.model.vocab_size, self.model.hidden_size
        total = torch.zeros(width, dtype=torch.float64, device="cpu")
        for first in range(0, rows, AVERAGED_ROWS):
            block = Piece.for_rows((rows, width), range(rows)[first : first + AVERAGED_ROWS])
            self._read({name: block})
            total += block.data.sum(0, dtype=torch.float64)
        return total / rows

    def _read(self, pieces: dict[str, Piece]) -> None:
        model = self.model
        if self.checkpoint:
            self.checkpoint.load({f"weights/{name}": piece for name, piece in pieces.items()})
        elif model.init == "random":
            draw_weights(pieces, model.spec.params, model, self.seed, model.init_depth_scaling)
        else:
            self._files.read(pieces, model)
