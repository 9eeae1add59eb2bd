"""The names and shapes that PEFT gives adapters. It adapts experts as parameters, and other linears as modules."""

from collections.abc import Iterator

import torch

from ...models.adapters import adapter_names
from ...models.ffn.experts import experts_in
from ...models.hf_tensors import WeightPart
from .safetensors import LazyTensor
from .weights import ExportedWeights


def peft_targets(adapters: ExportedWeights) -> dict[str, list[str]]:
    """In a model with experts, PEFT would take a bare `down_proj` to mean theirs too, so the paths are spelled out."""
    if not experts_in(adapters.architecture.spec):
        return {"target_modules": sorted(set(adapters.config.lora.targets))}
    in_layer = sorted({name.split(".", 3)[3] for name in _adapted(adapters)})
    return {
        "target_modules": [name.removesuffix(".weight") for name in in_layer if name.endswith(".weight")],
        "target_parameters": [name for name in in_layer if not name.endswith(".weight")],
    }


def peft_tensors(adapters: ExportedWeights) -> dict[str, LazyTensor]:
    tensors, wrappers = {}, {}
    for name in reversed(_adapted(adapters)):
        module = name.rpartition(".")[0]
        # PEFT wraps the experts' module once for each adapted parameter, and the last one's wrapper is outermost.
        path = wrappers[module] = f"{wrappers[module]}.base_layer" if module in wrappers else module
        a_name, b_name = adapter_names(name)
        a = WeightPart.whole(a_name, adapters.shapes[a_name])
        b = WeightPart.whole(b_name, adapters.shapes[b_name], adapters.architecture.spec.linears[name].sections)
        pair = LazyTensor.of(adapters, a), LazyTensor.of(adapters, b)
        if len(a.shape) == 3:  # PEFT has experts' adapters in this form even if their weights are transposed.
            (experts, rank, inputs), outputs = a.shape, b.shape[1]
            pair = (
                pair[0]._replace(shape=(experts * rank, inputs)),
                pair[1]._replace(shape=(outputs, rank * experts), blocks=_experts_last(adapters, b)),
            )
        tensors |= dict(zip(adapter_names(f"base_model.model.{path}"), pair, strict=True))
    return tensors


def _adapted(adapters: ExportedWeights) -> list[str]:
    return [name for name in adapters.architecture.spec.linears if adapter_names(name)[0] in adapters.shapes]


def _experts_last(adapters: ExportedWeights, b: WeightPart) -> Iterator[torch.Tensor]:
    """Turns [experts, outputs, rank] into [outputs, rank, experts]."""
    [(experts, outputs, rank)] = b.boxes
    for rows, _ in adapters.blocks((outputs, range(len(experts) * len(rank)))):
        yield adapters.read(b.weight, (experts, rows, rank)).permute(1, 2, 0).flatten()
