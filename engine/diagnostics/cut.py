"""Makes a config small enough for one rank to check, and keeps what its layout is about."""

from contextlib import suppress

from ...models.architecture import Architecture
from ...models.mixture import Mixture
from ...parallel_state.layout import Layout
from ..config.schema import Config
from ..plan.estimate import changed, one_rank_bytes
from ..plan.fit import BatchShape

SHORTEST_CUT = 256


def cut_to_fit(config: Config, layout: Layout, capacity: int) -> tuple[Config, list[str]]:
    """Cuts the batch to what shows accumulation, and the depth, experts and length to what one rank holds."""
    small, stages = config.model_copy(deep=True), layout.pp * config.parallel.pp_interleave
    enough = layout.size("replicas", "dp") * BatchShape.of(config, layout).rows * max(2, layout.pp)
    small.train.global_batch, small.train.batch_schedule = min(config.train.global_batch, enough), None
    model, kinds = small.model, config.model.layer_types
    if kinds and one_rank_bytes(small) > capacity:  # Both types come first, so that a cut keeps them.
        model.layer_types = kinds = (sorted(set(kinds)) + kinds)[: len(kinds)]
    shallowest = max(2, stages, *(places[0] + 1 for places in model.spec.kinds.values()))
    while one_rank_bytes(small) > capacity:
        if model.num_hidden_layers > shallowest:  # Depth goes first, since length is what the layout is about.
            model.num_hidden_layers = max(shallowest, model.num_hidden_layers // 2)
            model.layer_types, small.parallel.pp_layers = kinds and kinds[: model.num_hidden_layers], None
        elif fewer := _fewer_experts(small, capacity):
            setattr(model, *fewer)
        elif small.data.seq_len > SHORTEST_CUT:
            small.data.seq_len = max(SHORTEST_CUT, small.data.seq_len // 2)
            small.data.chat.overlong = "skip"
        else:
            break
    sizes = {
        "model.num_hidden_layers": (config.model.num_hidden_layers, model.num_hidden_layers),
        **{f"model.{key}": (getattr(config.model, key), getattr(model, key)) for key in _expert_keys(model)},
        "data.seq_len": (config.data.seq_len, small.data.seq_len),
        "train.global_batch": (config.train.global_batch, small.train.global_batch),
    }
    return small, [f"{key} from {whole} to {cut}" for key, (whole, cut) in sizes.items() if cut != whole]


def _expert_keys(model: Architecture) -> list[str]:
    """Returns the family's name for the number of its experts, if it has one."""
    return [key for key in Mixture.synonyms if key in model.family_keys]


def _fewer_experts(config: Config, capacity: int) -> tuple[str, int] | None:
    """Halves the experts if no length would fit. Stored weights have their number, so only random ones can."""
    shortest = changed(config, data={"seq_len": min(SHORTEST_CUT, config.data.seq_len)})
    if config.model.init != "random" or one_rank_bytes(shortest) <= capacity:
        return None
    for key in _expert_keys(config.model):
        with suppress(ValueError):  # A token's picks, or the groups, may need more.
            if (half := getattr(config.model, key) // 2) >= config.parallel.ep and config.model.replace(**{key: half}):
                return key, half
    return None
