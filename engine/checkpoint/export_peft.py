"""A folder that PEFT loads: the adapters, their settings and the tokenizer."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from ...models.hf_config import to_hf_config
from ...parallel_state.errors import Refusal
from ..base_weights import Base
from ..config.load import config_from_dict
from .export_hf import write_safetensors
from .export_tokenizer import write_tokenizer
from .files import printable, write_json
from .reader import glance_at
from .weights import Weights


def write_peft(weights: Weights, folder: Path, note: Callable[[str], None]) -> None:
    model, lora, source = weights.config.model, weights.config.lora, None
    with suppress(Refusal):  # the adapters need not be lost with an earlier run
        found = Base.of(weights.config, glance_at, adapters=weights.checkpoint)
        model = found.model
        if found.checkpoint and found.checkpoint.step == weights.checkpoint.state.get("base_step"):
            source = found.checkpoint.path
    base = model.hf if model.init == "pretrained" else None
    if base and (path := Path(base).expanduser()).exists():
        base = str((path if path.is_dir() else path.parent).resolve())
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "target_modules": sorted(set(lora.targets)),
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }
    write_json(folder / "adapter_config.json", settings)
    write_tokenizer(weights.checkpoint, folder, note)
    write_safetensors(weights, weights.shapes, folder / "adapter_model.safetensors", prefix="base_model.model.")
    for advice in _about_the_base(weights, base, str(source or model.init)):
        note(f"{printable(advice, 600)} --format hf gives the whole model as it was trained.")


def _about_the_base(weights: Weights, base: str | None, init: str) -> Iterator[str]:
    """PEFT's folder cannot say how the base differs from a published model."""
    if weights.config.lora.quantize == "nf4":
        yield "The adapter was trained on an NF4 base: load that with bnb_4bit_quant_type=nf4."
    if not base:
        yield f"The adapter belongs to the weights of model.init={init}: load it onto those."
        return
    with suppress(Refusal):
        published = config_from_dict({"model": {"hf": base}}).model
        ours, theirs = (to_hf_config(model, "fp32") for model in (weights.architecture, published))
        if keys := [key for key in ours if ours[key] != theirs.get(key)]:
            yield f"The run changed {', '.join(keys)} of {base}: load the base with the same."
