"""The values of `slurm.environment` may be secrets. They are stored in one place: a file that only its owner reads."""

import os
import re
import secrets
import shlex
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ...parallel_state.errors import Refusal
from ...parallel_state.textfiles import read_text
from .schema import Config
from .slurm import VARIABLE, SlurmConfig

MAX_BYTES = 2**20
_WAY_OUT = "Name another, or set slurm.environment_file=null to do without its variables."


class Environment(NamedTuple):
    """A job's variables, of which None unsets one, and the file from which its script takes them."""

    variables: dict[str, str | None]
    file: Path | None

    @classmethod
    def of(cls, slurm: SlurmConfig, run_dir: str) -> "Environment":
        """A file never changes, so that no later submission changes a queued job. Its name reveals no content."""
        folder, named = Path(os.path.abspath(run_dir), "slurm"), slurm.environment_file
        variables = (_read(Path(named).expanduser(), folder) if named else {}) | slurm.environment
        if not variables:
            return cls({}, None)
        for file in sorted(folder.glob("environment-*.sh")):
            with suppress(OSError):
                if _is_private(file.stat()) and file.read_bytes() == _as_script(variables):
                    return cls(variables, file)
        return cls(variables, folder / f"environment-{secrets.token_hex(6)}.sh")

    def write(self) -> None:
        if not self.file or self.file.exists():
            return
        try:
            self.file.parent.mkdir(parents=True, exist_ok=True)
            with open(self.file, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                if os.fstat(file.fileno()).st_mode & 0o077:
                    self.file.unlink()
                    raise Refusal(
                        f"{self.file.parent} cannot keep a file private, so slurm.environment cannot be stored there. "
                        "Export those variables in your shell instead, or choose another run.dir."
                    )
                file.write(_as_script(self.variables))
        except OSError as error:
            raise Refusal(
                f"cannot write {self.file}: {error.strerror}. Make room there, or choose another run.dir."
            ) from None

    def named_in(self, config: Config) -> Config:
        """Returns the config with the file in the place of the variables, which no dump holds."""
        keys = {"environment": {}, "environment_file": self.file and str(self.file)}
        return config.model_copy(update={"slurm": config.slurm.model_copy(update=keys)})


def store_environment(config: Config, run_dir: str | None = None) -> Config:
    """Moves the variables into their private file, before a config is written that may be submitted later."""
    if not config.slurm.environment:
        return config
    environment = Environment.of(config.slurm, run_dir or config.run.dir)
    environment.write()
    return environment.named_in(config)


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.getuid() and not status.st_mode & 0o077


def _as_script(variables: dict[str, str | None]) -> bytes:
    lines = (f"unset {name}" if it is None else f"export {name}={shlex.quote(it)}" for name, it in variables.items())
    return "".join(f"{line}\n" for line in lines).encode()


def _read(path: Path, own_folder: Path) -> dict[str, str | None]:
    """The file is parsed, and never run: a job sources a copy of what was understood."""
    if not os.path.exists(path) and os.path.exists(own_folder / path.name):  # The run has moved.
        path = own_folder / path.name
    try:
        lines = read_text(path, MAX_BYTES).split("\n")
    except Refusal as error:
        raise Refusal(f"slurm.environment_file: {error}. {_WAY_OUT}") from None
    variables: dict[str, str | None] = {}
    for number, line in enumerate(lines, 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        try:
            words = shlex.split(line)
        except ValueError:
            words = []
        match words:
            case ["unset", name] if VARIABLE.fullmatch(name):
                variables[name] = None
            case ["export", pair] | [pair] if re.match(f"{VARIABLE.pattern}=", pair) and pair.isprintable():
                name, _, variables[name] = pair.partition("=")
            case _:
                raise Refusal(
                    f"slurm.environment_file: {path}, line {number} is not NAME=value, `export NAME=value` or "
                    "`unset NAME`, in printable text. Quote a value with spaces, and give a comment a line of its own."
                )
    return variables
