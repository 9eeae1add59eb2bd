"""Chooses the checkpoints whose mean `--average` exports."""

from collections.abc import Callable

from ...parallel_state.errors import Refusal
from ..checkpoint.folder import CheckpointFolder, find_checkpoints
from ..checkpoint.reader import Checkpoint
from ..storage.checkpoints import step_of
from ..storage.locations import Location
from ..watch.divergence import divergence_warnings, was_diverging
from ..weights.base import Opener
from ..weights.mathematics import changed_notes
from ..weights.stored_config import stored_model


def last_checkpoints(source: Location, count: int) -> list[Location]:
    """Returns the last `count` checkpoints of a run, or those up to a checkpoint, oldest first. It reads none."""
    paths = find_checkpoints(source)
    if paths == [source.expanduser()]:
        # A name such as `.`, or a link such as `best`, does not say in which run the checkpoint lies.
        named = paths[0] if step_of(paths[0]) is not None else paths[0].resolve()
        if (last := step_of(named)) is not None:
            paths = [path for step, path in CheckpointFolder(named.parent).steps().items() if step <= last]
    if len(paths) < count:
        way_out = f"Give --average {len(paths)}" if len(paths) > 1 else "Leave --average out"
        raise Refusal(
            f"--average {count} needs {count} checkpoints, and up to {paths[-1]} there "
            f"{'are' if len(paths) > 1 else 'is'} only {len(paths)}. {way_out}; a run keeps more of them with a "
            "higher checkpoint.keep."
        )
    return paths[-count:]


def open_earlier(newest: Checkpoint, count: int, open_one: Opener, note: Callable[[str], None]) -> list[Checkpoint]:
    """Opens the other checkpoints of the mean. None is passed over, since the mean would then be another."""
    earlier = [open_one(str(path)) for path in last_checkpoints(newest.path, count)[:-1]]
    for each in (newest, *reversed(earlier)):
        if was_diverging(each.state):
            raise Refusal(
                f"{each.path} was saved while its run diverged, and would spoil the mean. Name a checkpoint before it, "
                "or average only later ones; `ithaca checkpoints RUN_DIR` lists them."
            )
        if _identity(each) != _identity(newest):
            raise Refusal(f"{each.path} holds another model than {newest.path}. Move it away, or average fewer.")
    model = stored_model(newest)[0]
    for each in earlier:
        for warning in divergence_warnings(each.state, each.path):
            note(warning)
        for change in changed_notes(stored_model(each)[0], model):
            note(f"warning: after step {each.step}, the run {change}. The export has the later value.")
    return earlier


def _identity(checkpoint: Checkpoint) -> tuple[object, ...]:
    """Adapters mean the same only on the same base, and with the same scale."""
    shapes = {key: shape for key, shape in checkpoint.shapes.items() if key.startswith("weights/")}
    base = checkpoint.state.get("base")
    return shapes, base, base and checkpoint.config.get("lora", {}).get("alpha")
