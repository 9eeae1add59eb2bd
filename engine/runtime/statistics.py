"""Statistics by layer: each rank's measurements, added up over all ranks and named as in the metrics."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...models.mixers.softmax import SoftmaxAttention
from ...models.probe import Probe
from ...models.spec import EMBEDDING, ModelSpec
from ...parallel_state.collectives import all_reduce, all_reduce_max
from ...parallel_state.manager import Group, ProcessGroupManager


def layer_of(name: str) -> str:
    """Returns the layer of a weight. The final norm goes with the head, and a tied head with the embedding."""
    return name.split(".")[2] if name.startswith("model.layers.") else "embedding" if name == EMBEDDING else "head"


def norms(
    statistic: str, squares: dict[str, Tensor], names: Sequence[str], groups: ProcessGroupManager
) -> dict[str, float]:
    """Takes the squared norms of the shards that this rank counts, of the weights that have these `names`."""
    by_place = {place: [torch.zeros((), dtype=torch.float64, device=groups.device)] for place in map(layer_of, names)}
    for name, square in squares.items():
        by_place[layer_of(name)].append(square)
    own = torch.stack([torch.stack(each).sum() for each in by_place.values()])
    totals = all_reduce(own, groups.world).sqrt().tolist()
    return {f"layers/{statistic}/{place}": norm for place, norm in zip(by_place, totals, strict=True)}


def probed(probe: Probe, spec: ModelSpec, sources: Sequence[str], world: Group) -> dict[str, float]:
    """Returns what the forward passes of all ranks have measured."""
    sums, peaks = (probe.squares, probe.tokens, probe.losses, probe.targets), (probe.largest, probe.largest_lse.amax(1))
    squares, (tokens,), losses, targets = _lists(all_reduce(torch.cat(sums), world), sums)
    largest, largest_lse = _lists(all_reduce_max(torch.cat(peaks), world), peaks)
    places, figures = ["embedding", *range(len(spec.layers))], {}
    if tokens:
        rms = (math.sqrt(total / tokens / spec.hidden_size) for total in squares)
        figures |= {f"layers/activation_rms/{place}": value for place, value in zip(places, rms, strict=True)}
        figures |= {f"layers/activation_max/{place}": value for place, value in zip(places, largest, strict=True)}
        attending = (index for index, layer in enumerate(spec.layers) if isinstance(layer.mixer, SoftmaxAttention))
        figures |= {f"layers/attention_lse/{index}": largest_lse[index] for index in attending}
    by_source = zip(sources, losses, targets, strict=True)
    return figures | {f"train_loss/{name}": loss / count for name, loss, count in by_source if count}


def first_not_finite(figures: dict[str, float]) -> str | None:
    """Tells where a NaN or an infinity began. Activations carry one up, and gradients carry one down."""
    for statistic, words, end in (
        ("weight_norm", "weights", 0),
        ("activation_max", "activations", 0),
        ("grad_norm", "gradients", -1),
    ):
        own = {key.rpartition("/")[2]: x for key, x in figures.items() if key.startswith(f"layers/{statistic}/")}
        if places := [place for place, value in own.items() if not math.isfinite(value)]:
            where = f"layer {places[end]}" if places[end].isdigit() else f"the {places[end]}"
            return f"the first {words} that are not finite are in {where}"
    return None


def _lists(joined: Tensor, like: Sequence[Tensor]) -> list[list[float]]:
    return [part.tolist() for part in joined.cpu().split([len(each) for each in like])]
