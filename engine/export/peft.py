"""A folder that PEFT loads: the adapters and their settings, and their base unless a published model is that base."""

import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...models.architecture import Architecture
from ...models.hf_config import MAX_BYTES, is_multimodal, read_hf_config, read_quantisation, to_hf_config
from ...models.hub import HubId, locate, pinned
from ...parallel_state.errors import Refusal
from ...parallel_state.textfiles import read_text
from ..checkpoint.files import write_json
from ..job.team import Team
from ..storage.locations import Location, in_bucket
from ..weights.base import Base
from ..weights.base_identity import identify_base
from .destination import Folders
from .hf import hf_config, write_hf
from .peft_adapters import peft_targets, peft_tensors
from .safetensors import write_safetensors
from .tokenizer import GENERATION
from .weights import ExportedWeights, Frozen, run_dtype

BASE_FOLDER = "base"
_WITHOUT_EFFECT = {"initializer_range", "max_position_embeddings", "bos_token_id", "eos_token_id", "pad_token_id"}
_WITHOUT_EFFECT |= {"router_aux_loss_coef"}


def write_peft(
    adapters: ExportedWeights,
    base: Base,
    folders: Folders,
    final_folder: Location,
    token_ids: dict[str, Any],
    note: Callable[[str], None],
) -> None:
    """PEFT takes the mathematics and the stop tokens from the base that the folder names, and has no other place."""
    folder = folders.small
    write_safetensors(peft_tensors(adapters), folders.large / "adapter_model.safetensors")
    if difference := _difference(adapters, base, _stop_tokens(folder)):
        name, revision = str(final_folder / BASE_FOLDER), None
        frozen = Frozen(adapters.checkpoint, run_dtype(adapters.checkpoint), base)
        moved = "; PEFT reads no bucket, so change it there once you have downloaded both" * in_bucket(name)
        note(f"{difference}, so the base is written to {name}. adapter_config.json names that path{moved}.")
        write_hf(frozen, folders.inner(BASE_FOLDER), token_ids, note)
        if (folder / GENERATION).exists():
            shutil.copyfile(folder / GENERATION, folder / BASE_FOLDER / GENERATION)
    else:
        name, revision = _published_name(adapters, base)
    lora = adapters.config.lora
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": name,
        "revision": revision,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        **peft_targets(adapters),
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }
    write_json(folder / "adapter_config.json", settings)


def reads_base(adapters: ExportedWeights, base: Base, folder: Path) -> bool:
    """Tells whether `write_peft` will read the base's weights. `folder` has the export's tokenizer."""
    return bool(_difference(adapters, base, _stop_tokens(folder))) or not _has_commit(base)


def _has_commit(base: Base) -> bool:
    """A commit vouches for its weights. Anything else may have changed since the run."""
    return bool((hub_id := HubId.parse(base.model.hf or "")) and hub_id.commit)


def _difference(adapters: ExportedWeights, base: Base, stops: set[int]) -> str | None:
    """Tells why no published model, loaded as it is, will do as the base."""
    source = base.model.hf
    if base.model.init != "pretrained" or not source:
        return f"The adapters were trained on model.init={base.checkpoint.path if base.checkpoint else base.model.init}"
    if adapters.config.lora.quantize == "nf4":
        return f"The run rounded {source} to NF4"
    folder = locate(source, ["config.json", GENERATION], "model.hf")
    try:  # model.hf may name an edited copy of the file, which PEFT would not read.
        published = Architecture(**read_hf_config(source if HubId.parse(source) else folder))
        theirs = to_hf_config(published.at_length(1), str(adapters.dtype))
    except Refusal:
        return f"The run did not follow the config.json of {source}"
    if is_multimodal(source):
        return f"The run took only the language model of {source}"
    if quantisation := read_quantisation(source if HubId.parse(source) else folder):
        # Transformers would compute with the packed weights, and PEFT cannot adapt experts in that form.
        return f"The run dequantised {source} from {quantisation.name}"
    ours = hf_config(adapters)
    if keys := [key for key in ours if key not in _WITHOUT_EFFECT and ours[key] != theirs.get(key)]:
        return f"The run changed {', '.join(keys)} of {source}"
    if adapters.trained_length > theirs["max_position_embeddings"]:
        return f"The run was longer than the {theirs['max_position_embeddings']:,} positions of {source}"
    if missing := stops - _stop_tokens(folder):
        return f"{source} does not stop at token {min(missing)}, as the run does"
    return None


def _stop_tokens(folder: Path) -> set[int]:
    """Transformers reads the first of these files that there is."""
    for name in (GENERATION, "config.json"):
        with suppress(Refusal, ValueError, AttributeError, RecursionError):
            ends = json.loads(read_text(folder / name, MAX_BYTES)).get("eos_token_id")
            return {end for end in (ends if isinstance(ends, list) else [ends]) if isinstance(end, int)}
    return set()


def _published_name(adapters: ExportedWeights, base: Base) -> tuple[str, str | None]:
    source = base.model.hf or ""
    if not _has_commit(base):
        identify_base(base, adapters.checkpoint, Team())
    if hub_id := HubId.parse(pinned(source)):
        return hub_id.repo, hub_id.commit or hub_id.revision
    return str(locate(source, [], "model.hf").resolve()), None
