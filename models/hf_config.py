"""Between an `Architecture` and a Hugging Face `config.json`, read as Transformers reads it."""

import json
import reprlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import ValidationError

from ..parallel_state.errors import Refusal
from ..parallel_state.textfiles import read_text
from .architecture import FAMILIES, Architecture, hf_class
from .hf_fields import Editable
from .hub import HubId, locate

MAX_BYTES = 2**22
_LARGEST_BLOCK = 1024
_OTHER_NAMES = {"ministral": "mistral"}  # Transformers' name for a Mistral whose layers differ in their window.
_OUTER_KEYS = ("eos_token_id", "tie_word_embeddings", "quantization_config")  # A multimodal model has these outside.

T = TypeVar("T")


class Quantisation(NamedTuple):
    """How a model's files hold its weights, if those can be unpacked."""

    name: str
    block: tuple[int, int] | None = None  # Block FP8 has a scale for so many rows and columns. MXFP4 has no choice.


def read_hf_config(source: str | Path) -> dict[str, Any]:
    """Returns every key of the model's family, from a folder, a JSON file or a hub id."""
    return _read(source, lambda given: _architecture(_text_model(given) or given).model_dump())


def is_multimodal(source: str | Path) -> bool:
    """Of a multimodal model, only the language model is read."""
    return _read(source, _text_model) is not None


def read_quantisation(source: str | Path) -> Quantisation | None:
    return _read(source, lambda given: _quantisation(_text_model(given) or given))


def _read(source: str | Path, interpret: Callable[[dict[str, Any]], T]) -> T:
    path = Path(source).expanduser() if Path(source).suffix.lower() == ".json" else None
    folder = locate(str(source), ["config.json"], "model.hf")
    if not (path and path.is_file()):
        path = folder / "config.json"
    if not path.is_file():
        raise Refusal(f"model.hf: {source} has no config.json; give the folder of a Hugging Face model")
    text = read_text(path, MAX_BYTES)
    try:
        if not isinstance(given := json.loads(text), dict):
            raise ValueError("it must hold one JSON object")
        return interpret(given)
    except ValidationError as error:
        first = error.errors()[0]
        where = f"{'.'.join(map(str, first['loc']))}={reprlib.repr(first['input'])}: " if first["loc"] else ""
        raise Refusal(f"model.hf: {path}: {where}{first['msg'].removeprefix('Value error, ')}") from error
    except (json.JSONDecodeError, RecursionError) as error:
        raise Refusal(f"model.hf: {path} is not valid JSON: {error}") from error
    except Editable as error:
        raise Refusal(f"model.hf: {path}: {error}. {_how_to_edit(str(source), path)}") from error
    except ValueError as error:
        raise Refusal(f"model.hf: {path}: {error}") from error


def _how_to_edit(source: str, path: Path) -> str:
    """The weights and the tokenizer are looked for beside the file."""
    if not (hub_id := HubId.parse(source)):
        return f"Edit the file, or a copy in the same folder, and give that: model.hf={path.with_name('edited.json')}"
    revision = f" --revision {revision}" if (revision := hub_id.commit or hub_id.revision) else ""
    return f"Run `hf download {hub_id.repo}{revision} --local-dir FOLDER`, edit it there, and set model.hf=FOLDER"


def _text_model(given: dict[str, Any]) -> dict[str, Any] | None:
    for name, family in FAMILIES.all().items():
        if family.hf_multimodal and family.hf_multimodal == given.get("model_type"):
            outer = {key: given[key] for key in _OUTER_KEYS if given.get(key) is not None}
            return (
                (given["text_config"] if isinstance(given.get("text_config"), dict) else {})
                | outer
                | {"model_type": name}
            )
    return None


def _quantisation(given: dict[str, Any]) -> Quantisation | None:
    if not (stated := given.get("quantization_config")):
        return None
    method = stated.get("quant_method") if isinstance(stated, dict) else None
    if method == "mxfp4":
        return Quantisation("MXFP4")
    unread = f"quant_method={reprlib.repr(method)}"
    if method == "fp8":
        match stated.get("weight_block_size", [128, 128]):  # Transformers has this default.
            case [int(rows), int(columns)] if 0 < min(rows, columns) <= max(rows, columns) <= _LARGEST_BLOCK:
                return Quantisation("block FP8", (rows, columns))
            case other:
                unread = f"weight_block_size={json.dumps(other)[:100]}"
    raise ValueError(
        f"its quantization_config has {unread}, and of quantised weights only block FP8 and MXFP4 can be read; "
        "use a bf16 release of the model"
    )


def _architecture(given: dict[str, Any]) -> Architecture:
    name = _OTHER_NAMES.get(str(given.get("model_type")), given.get("model_type"))
    family = FAMILIES.find(name, "model_type")
    _quantisation(given)
    fields = family.from_hf(given)
    heads = given.get("architectures") or []
    known = {each.lower() for each in (*map(hf_class, FAMILIES.all()), *(f"{n}ForCausalLM" for n in _OTHER_NAMES))}
    if not isinstance(heads, list) or (heads and not any(str(head).lower() in known for head in heads)):
        raise ValueError(
            f"architectures={json.dumps(heads)[:200]} is not a causal language model that Ithaca has; "
            f"use a {family.__name__}ForCausalLM"
        )
    model = Architecture.model_validate(fields | {"model_type": name})
    # `layer_types` stays only where it says something, so that the depth and the window can be overridden alone.
    for simpler in {"layer_types": None, "sliding_window": None}, {"layer_types": None}:
        if model.layer_types and (other := model.replace(**simpler)).spec == model.spec:
            return other
    return model


def to_hf_config(model: Architecture, dtype: str) -> dict[str, Any]:
    """Returns a `config.json` with which Transformers computes the same model. `dtype` is `bf16`, `bfloat16` or such.

    It is of the model's own family if Transformers can express it there, or else of another that computes the same.
    """
    dtype = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}.get(dtype, dtype.removeprefix("torch."))
    for name in model.model_type, "llama", "mistral":
        with suppress(ValueError):
            config = model.replace(model_type=name).to_hf()
            if _architecture(config).spec == model.spec:
                return config | {"attention_dropout": 0.0, "dtype": dtype, "torch_dtype": dtype}
    if model.sublayers:
        raise Refusal(
            f"a config.json of {model.model_type} cannot describe model.sublayers. Use the checkpoint itself; "
            "to be exported, a model with sublayers of its own must be a family of its own"
        )
    keys = ("attention_bias", "mlp_bias", "sliding_window", "head_dim")
    asked = ", ".join(f"model.{key}={json.dumps(value)}" for key in keys if (value := getattr(model, key)))
    raise Refusal(
        f"Transformers has no model that is a {model.model_type} with {asked}, so no config.json can describe it; "
        "use the checkpoint itself, or train without these. For your own family, mend its `to_hf` or `hf_defaults`"
    )
