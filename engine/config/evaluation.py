"""The `eval` section."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from ...models.settings import Settings
from .numbers import Count, Length, PositiveCount

OWN_TASKS = ("loss", "passkey")  # Any other name is the harness's.
BENCHMARK_KEYS = ("task_dir", "fewshot", "limit", "chat", "ruler_lengths")


def _as_typed(tasks: list[str]) -> list[str]:
    """`a,b` without brackets arrives as one entry."""
    names = [name.strip() for entry in tasks for name in entry.split(",")]
    if wrong := [name for name in names if not (0 < len(name) <= 200 and name.isprintable())]:
        raise ValueError(f"{wrong[0][:100]!r} is not a task's name")
    return list(dict.fromkeys(names))


class EvalConfig(Settings):
    """Validation, benchmarks and `ithaca eval`. See [evaluation.md](evaluation.md)."""

    every: Count | None = None
    """Steps between validations, besides the last step; 0 turns validation off. Default: about a tenth of the run."""
    samples: PositiveCount | Literal["all"] | None = None
    """The most samples of each source, spread evenly over it. Default: 8 steps' worth in training, all in `eval`."""
    weights: str | None = None
    """`ithaca eval`: a run, a checkpoint, or `init` for `model.init`. Default: the newest in `run.dir`, else `init`."""
    tasks: Annotated[list[str], AfterValidator(_as_typed)] = []
    """`loss`, `passkey`, and lm-evaluation-harness's tasks and groups. Default: the first two, where they can run."""
    milestones: Literal["in_job", "chained"] | None = None
    """Score `tasks` at each milestone and at the last step: between training steps, or in Slurm jobs of their own."""
    nodes: int | None = Field(default=None, gt=0, le=2**16)
    """The nodes of each `chained` job. Default: `slurm.nodes`."""
    task_dir: str | None = None
    """A folder of further tasks, in the harness's YAML."""
    fewshot: int | None = Field(default=None, ge=0, le=10**6)
    """Examples before each of the harness's questions. Default: each task's own number."""
    limit: PositiveCount | None = None
    """Take only this many documents from the start of each of the harness's tasks, and of each of RULER's lengths."""
    chat: bool = False
    """Put the harness's prompts in the chat template, with each example as a turn."""
    ruler_lengths: list[Length] = Field(default=[], max_length=100)
    """Tokens in RULER's prompts. Default: `data.seq_len`."""
    passkey_lengths: list[Length] = Field(default=[], max_length=100)
    """Tokens in a passkey prompt. Default: `data.seq_len`, and its half, quarter and eighth."""
    passkey_depths: list[Annotated[float, Field(ge=0, le=1)]] = Field(
        default=[0.0, 0.25, 0.5, 0.75, 1.0], min_length=1, max_length=101
    )
    """Where the key stands, from 0, the start of the prompt, to 1, just before the question."""
    passkey_trials: int = Field(default=4, gt=0, le=10000)
    """Keys for each length and depth."""
    dir: str | None = None
    """Where `ithaca eval` writes. Default: a folder named after the weights, in `eval/` of `run.dir`."""

    @property
    def benchmarks(self) -> list[str]:
        return [name for name in self.tasks if name not in OWN_TASKS]

    def settings_by_task(self, seq_len: int) -> dict[str, Any]:
        """Returns the keys that each task's scores depend on."""
        keys = {"loss": {"samples"}, "passkey": {"passkey_lengths", "passkey_depths", "passkey_trials"}}
        others = set[str](BENCHMARK_KEYS) - {"task_dir"}  # The folder may move with the run.
        return {name: self.model_dump(include=keys.get(name, others)) | {"seq_len": seq_len} for name in self.tasks}
