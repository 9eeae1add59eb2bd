"""The config's `slurm` section. Its values reach a script, so each is checked here or quoted there."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from ...models.settings import Settings

DIRECTIVE = re.compile(r"--([a-z][a-z-]*)(?:(?:=| +)(.+))?")
VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_TIME = re.compile(r"(?:(\d{1,4})-)?(\d{1,6})(?::(\d\d?))?(?::(\d\d?))?", re.ASCII)
# Directives that would undo what the job is checked for or relies on, and what to use instead.
_TAKEN = {
    "nodes": "slurm.nodes",
    "ntasks": "slurm.nodes and slurm.ranks_per_node",
    "ntasks-per-node": "slurm.ranks_per_node",
    "cpus-per-task": "slurm.cpus_per_rank",
    "partition": "slurm.partition",
    "time": "slurm.time",
    "signal": "slurm.save_s",
    "dependency": "--after",
    "chdir": "the working directory",
    "array": "one submission for each run",
    "wrap": "a copy of a template",
}


def _one_line(text: str) -> str:
    if not (text.strip() and text.isprintable()):
        raise ValueError(f"{text[:100]!r} must be one line of printable text")
    return text


Line = Annotated[str, Field(max_length=4096), AfterValidator(_one_line)]


def checked_variables(pairs: Any) -> dict[str, str | None]:
    """No message shows any of `pairs`: a slip, such as `{NAME=value}`, can put a secret anywhere in it."""
    if pairs is not None and not isinstance(pairs, Mapping):
        raise ValueError("it takes `NAME: value` pairs")
    variables: dict[str, str | None] = {}
    for number, (name, value) in enumerate((pairs or {}).items(), 1):
        if not VARIABLE.fullmatch(str(name)):
            raise ValueError(
                f"entry {number} does not begin with a variable's name; write `NAME: value`, with a space after the "
                "colon, and only letters, digits and _ in the name"
            )
        is_text = isinstance(value, str) and value.isprintable()
        if not (value is None or is_text or type(value) in (int, float)):
            raise ValueError(f"the value of {name} must be one line of printable text; put it in quotes")
        variables[str(name)] = None if value is None else str(value)
    return variables


def seconds_of(time: str) -> int:
    """Reads Slurm's `M`, `M:S`, `H:M:S`, `D-H`, `D-H:M` or `D-H:M:S`. Anything else gives 0."""
    if not (match := _TIME.fullmatch(time)):
        return 0
    days, *parts = (int(part or 0) for part in match.groups())
    units = (3600, 60, 1) if match[1] or match[4] else (60, 1, 0)
    return days * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=True))


def _time_limit(time: str) -> str:
    if not seconds_of(time):
        raise ValueError(f"{time!r} is not a time limit; write minutes, HH:MM:SS or D-HH:MM:SS, or remove the key")
    if time.isdecimal() and int(time) >= 3600:
        as_seconds = f"{int(time) // 3600}:{int(time) // 60 % 60:02}:{int(time) % 60:02}"
        raise ValueError(f"{time} may be minutes, or what a YAML tool made of {as_seconds}; write 'HH:MM:SS'")
    return time


def _size(memory: str) -> str:
    if not re.fullmatch(r"[0-9]{1,12}([KMGT]B?)?", memory.upper()):
        raise ValueError(f"{memory!r} is not a size; write a whole number and M, G or T, such as 500G")
    return memory.upper().removesuffix("B")


def _image(image: str) -> str:
    if re.search(r"://[^/@#]*:[^/@]*@(?!sha256:)", image):
        raise ValueError(
            "the address has a password, which all could read in the list of processes; "
            "log in to the registry with enroot or Apptainer, and leave the password out"
        )
    return image


def _options(directives: list[str]) -> list[str]:
    for directive in directives:
        if not (match := DIRECTIVE.fullmatch(directive)) or re.search(r"\s--[a-z]", directive):
            shown = re.sub(r"(--export[= ]+).*", r"\1...", directive)
            raise ValueError(f"{shown!r} is not one long option; write --name or --name=value in each entry")
        if match[1] in _TAKEN:
            raise ValueError(f"--{match[1]} cannot be set here; use {_TAKEN[match[1]]}")
    return directives


class SlurmConfig(Settings):
    """What `ithaca submit` asks Slurm for. See [clusters.md](clusters.md)."""

    nodes: int = Field(default=1, gt=0, le=2**16)
    """How many nodes."""
    ranks_per_node: int = Field(default=8, gt=0, le=1024)
    """One for each GPU."""
    cpus_per_rank: PositiveInt = 8
    """CPUs that the job asks for, for each rank. Ranks with GPUs divide all that it gets."""
    memory: Annotated[Line, AfterValidator(_size)] | None = None
    """Host memory on each node, such as `500G`. Default: all of it."""
    hardware: Line = "auto"
    """What to plan for: `h100`, `h200`, `a100`, `a100-40gb`, `rtx4090`, `cpu` or a file. `auto` asks Slurm."""
    partition: Line | None = None
    """Default: the cluster's."""
    account: Line | None = None
    """Default: yours."""
    name: Line | None = None
    """The job's name. Default: the name of `run.dir`."""
    time: Annotated[Line, AfterValidator(_time_limit)] | None = None
    """The limit of one start, such as `12:00:00` or `2-00:00:00`. Default: the partition's."""
    save_s: int | None = Field(default=None, gt=0, lt=2**16)
    """Seconds before the limit at which the job saves and requeues. Default: 600, or a quarter of a shorter `time`,
    and more where steps are long."""
    max_restarts: NonNegativeInt = 3
    """How many times in a row the job restarts after a failure without having saved a new checkpoint."""
    container: Annotated[Line, AfterValidator(_image)] | None = None
    """An image that has Ithaca installed."""
    container_runtime: Literal["auto", "pyxis", "apptainer"] = "auto"
    """`auto` is Apptainer for a `.sif` file, else Pyxis."""
    mounts: list[Line] = []
    """For the container: `FOLDER` or `FOLDER:INSIDE[:ro]`, besides the folders that the config names."""
    modules: list[Line] = []
    """For `module load`."""
    environment: Annotated[dict[str, str | None], BeforeValidator(checked_variables)] = Field(
        default={}, exclude=True, repr=False
    )
    """Variables for the job. Values are plain text, with no `$` expanded; null unsets. They are kept private."""
    environment_file: Line | None = None
    """A file of `NAME=value` lines for the job's environment. `environment` overrides them."""
    directives: Annotated[list[Line], AfterValidator(_options)] = []
    """Further sbatch options, such as `--qos=high`."""

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node

    @property
    def memory_gib(self) -> float | None:
        """Returns the memory asked for, or None for all of a node's. Slurm's default unit is the mebibyte."""
        size = self.memory or "0"
        return int(size.rstrip("KMGT")) * {"K": 2**-20, "G": 1, "T": 2**10}.get(size[-1], 2**-10) or None

    @property
    def warning_s(self) -> int:
        return self.save_s or (min(600, max(1, seconds_of(self.time) // 4)) if self.time else 600)

    @model_validator(mode="after")
    def _exports_no_value(self) -> Self:
        """The values in `--export=ALL,NAME=value` may be secrets too, so they move to `environment`."""
        for number, match in enumerate(map(DIRECTIVE.fullmatch, self.directives)):
            if match and match[1] == "export" and "=" in (match[2] or ""):
                entries = [entry.partition("=") for entry in match[2].strip("\"'").split(",")]
                given = checked_variables({name: value for name, equals, value in entries if equals})
                self.environment = given | self.environment
                kept = ",".join(name for name, equals, _ in entries if not equals)
                self.directives[number] = f"--export={kept or 'NONE'}"
        return self

    @model_validator(mode="after")
    def _leaves_time_to_train(self) -> Self:
        if self.time and self.warning_s >= seconds_of(self.time):
            raise ValueError(f"save_s={self.warning_s} leaves nothing of time={self.time}; lower it, or raise time")
        return self
