"""Whether a frozen base is the one that adapters were trained on, wherever and in whatever format it is now."""

import math
from typing import Any

import xxhash

from ...parallel_state.errors import Refusal
from ...parallel_state.pieces import Piece
from ..checkpoint import Checkpoint
from ..checkpoint.manifest import step_name
from ..checkpoint.team import Team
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
        name: Piece.for_rows(param.shape, range(param.shape[0])[:PROBED_ROWS])
        for name, param in base.model.spec.linears.items()
        if name.startswith(ends)
    }
    base.fill(pieces)
    fingerprint = xxhash.xxh3_128_hexdigest(b"".join(piece.data.numpy().tobytes() for piece in pieces.values()))
    if adapters and adapters.state.get("base") != fingerprint:
        raise _other_weights(base, adapters)
    return fingerprint


def _checksum(base: Base, team: Team) -> str:
    """Checksums every value. The ranks share the reading, and their sum does not depend on who read what."""
    blocks = []
    for name, shape in base.model.parameter_shapes().items():
        rows = max(1, BLOCK_VALUES // math.prod(shape[1:]))
        blocks += [(name, shape, range(shape[0])[first : first + rows]) for first in range(0, shape[0], rows)]

    def digest(name: str, shape: tuple[int, ...], rows: range) -> int:
        piece = Piece.for_rows(shape, rows)
        base.fill({name: piece})
        team.tick()
        place = xxhash.xxh3_64_intdigest(f"{name} {rows.start}".encode())
        return xxhash.xxh3_128_intdigest(piece.data.numpy().data, seed=place)

    sums = team.gather(lambda: sum(digest(*block) for block in blocks[team.rank :: team.size]))
    return team.lead(lambda: f"{sum(sums) % 2**128:032x}")


def _other_weights(base: Base, adapters: Checkpoint) -> Refusal:
    first = "the model" if (step := base_step(adapters)) is None else f"the checkpoint {step_name(step)}"
    return Refusal(
        f"the adapters in {adapters.path} were trained on other weights than {base.setting} gives now. "
        f"Put back {first} that they started from, or, to train on, name its new place."
    )
