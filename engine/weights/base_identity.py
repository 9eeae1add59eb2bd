"""Whether a frozen base is the one that adapters were trained on, wherever and in whatever format it is now."""

from typing import Any

import xxhash

from ...models.hf_tensors import Box, blocks_of
from ...parallel_state.errors import Refusal
from ..checkpoint import Checkpoint
from ..checkpoint.blocks import room_for
from ..job.team import Team
from ..storage.checkpoints import step_name
from .base import Base, base_step

PROBED_ROWS = 4
BLOCK_VALUES = 2**26  # A rank holds this many at a time, in fp32.


def identify_base(base: Base, adapters: Checkpoint | None, team: Team) -> dict[str, Any]:
    """Returns what a checkpoint of adapters stores of its base. Other weights than `adapters` had are refused."""
    fingerprint = team.lead(lambda: probe_base(base, adapters))
    checksum = _checksum(base, team)
    if adapters and adapters.state.get("base_checksum") not in (checksum, None):  # Format 1 has none.
        raise _other_weights(base, adapters)
    return {"base": fingerprint, "base_checksum": checksum, "base_step": base.checkpoint and base.checkpoint.step}


def probe_base(base: Base, adapters: Checkpoint | None) -> str:
    """Returns the fingerprint of a few rows of the first and the last layer. It quickly refuses most other models."""
    ends = "model.layers.0.", f"model.layers.{base.model.num_hidden_layers - 1}."
    pieces = {
        name: room_for(_first_rows(param.shape), param.shape)
        for name, param in base.model.spec.linears.items()
        if name.startswith(ends)
    }
    base.fill(pieces)
    fingerprint = xxhash.xxh3_128_hexdigest(b"".join(piece.data.numpy().tobytes() for piece in pieces.values()))
    if adapters and adapters.state.get("base") != fingerprint:
        raise _other_weights(base, adapters)
    return fingerprint


def _first_rows(shape: tuple[int, ...]) -> Box:
    """Of experts, these are the first rows of the first few."""
    return (*(range(size)[:PROBED_ROWS] for size in shape[:-1]), range(shape[-1]))


def _checksum(base: Base, team: Team) -> str:
    """Checksums every value. The ranks share the reading, and their sum does not depend on who read what."""
    shapes = base.model.parameter_shapes()
    blocks = [
        (name, box) for name, shape in shapes.items() for box in blocks_of(tuple(map(range, shape)), BLOCK_VALUES)
    ]

    def digest(name: str, box: Box) -> int:
        piece = room_for(box, shapes[name])
        base.fill({name: piece})
        team.tick()
        start = ",".join(map(str, piece.offset[:-1] or piece.offset))
        return xxhash.xxh3_128_intdigest(
            piece.data.numpy().data, seed=xxhash.xxh3_64_intdigest(f"{name} {start}".encode())
        )

    sums = team.gather(lambda: sum(digest(*block) for block in blocks[team.rank :: team.size]))
    return team.lead(lambda: f"{sum(sums) % 2**128:032x}")


def _other_weights(base: Base, adapters: Checkpoint) -> Refusal:
    first = "the model" if (step := base_step(adapters)) is None else f"the checkpoint {step_name(step)}"
    return Refusal(
        f"the adapters in {adapters.path} were trained on other weights than {base.setting} gives now. "
        f"Put back {first} that they started from, or, to train on, name its new place."
    )
