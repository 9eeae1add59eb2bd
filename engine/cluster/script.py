"""Renders a config as a batch script. A template runs as it is, so rendering replaces whole lines of it."""

import os
import re
import shlex
import sys
from dataclasses import dataclass
from importlib import resources
from itertools import filterfalse
from pathlib import Path

from huggingface_hub import constants as hub

from ...parallel_state.errors import Refusal
from ..config.environment import Environment
from ..config.slurm import DIRECTIVE, SlurmConfig
from ..storage.locations import in_bucket

_UNPIN = "import sys, ithaca.engine.storage.locations as s; [s.locate(it).unlink(True) for it in sys.argv[1:]]"
ON_ALL_RANKS = ("train", "verify", "eval", "generate", "doctor")
DATASETS_CACHE = Path(os.environ.get("HF_DATASETS_CACHE") or Path(hub.HF_HOME, "datasets"))
_SITE = "# The site's modules and environment."
_KEEPER = "# `keep` runs"
_MOVE_THE_CACHE = ("HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME")  # These hide what `ithaca submit` has fetched.
# A user's directive on the left replaces the template's on the right, with which it conflicts.
_REPLACES = {"no-requeue": "requeue", "mem-per-cpu": "mem", "mem-per-gpu": "mem"}
_REPLACES |= dict.fromkeys(("gpus", "gpus-per-task"), "gpus-per-node")


@dataclass(frozen=True, kw_only=True)
class Request:
    """Describes what one job runs."""

    verb: str
    arguments: list[str]
    run_dir: Path  # It is absolute.
    gpus: bool
    after: str | None
    offline: bool  # All that the job needs from the hub is in the cache.
    paths: list[str]  # The job uses these outside run.dir, so a container must mount them.
    pins: list[str]  # These files keep its checkpoints from being pruned until it ends.
    plugins: list[str]  # These were named on the command line.
    takes_turns: bool = False  # It waits for the earlier jobs of its name.


def render(request: Request, slurm: SlurmConfig, environment: Environment) -> str:
    if request.verb not in ON_ALL_RANKS:
        slurm = slurm.model_copy(update={"nodes": 1, "ranks_per_node": 1})
    name = slurm.container_runtime if slurm.container else "one-node" if slurm.nodes == 1 else "multi-node"
    if slurm.container and name == "auto":
        name = "apptainer" if slurm.container.lower().endswith(".sif") else "pyxis"
    template = (resources.files("ithaca.slurm") / f"{name}.sbatch").read_text("utf-8")
    lines = template.partition(_KEEPER)[0].splitlines()
    matches = (DIRECTIVE.fullmatch(line.removeprefix("#SBATCH ")) for line in lines)
    given: dict[str, str | None] = {match[1]: match[2] for match in matches if match}
    script = [*lines[:2], *(_directive(*each) for each in _directives(given, slurm, request).items())]
    for line in lines[lines.index("set -e") :]:
        if line == _SITE:
            script += [line, *_site(slurm, request, environment)]
        elif line.startswith("image="):
            image = slurm.container or ""
            script.append(f"image={_quoted(os.path.abspath(image) if os.path.exists(image) else image)}")
        elif line.startswith("mounts="):
            script.append(f"mounts={_quoted(','.join(_mounts(slurm.mounts, request)))}")
        else:
            script.append(line if request.gpus else line.replace(" --nv", ""))
    return "\n".join([*script, _command(slurm, request), ""])


def _directives(given: dict[str, str | None], slurm: SlurmConfig, request: Request) -> dict[str, str | None]:
    """Merges the template's directives, the config's keys and `slurm.directives`. Each replaces the earlier."""
    if "\\" in str(run_dir := request.run_dir):
        raise Refusal(f"run.dir={str(run_dir)!r} has a backslash, which Slurm drops from a log's path. Choose another.")
    after = request.after and f"afterok:{request.after.replace(',', ':')}"
    chosen = {
        "job-name": slurm.name or run_dir.name + f"-{request.verb}" * (request.verb != "train"),
        "nodes": slurm.nodes,
        "ntasks-per-node": slurm.ranks_per_node,
        "gpus-per-node": request.gpus and slurm.ranks_per_node,
        "cpus-per-task": slurm.cpus_per_rank,
        "mem": slurm.memory or "0",
        "time": slurm.time,
        "signal": request.verb == "train" and f"USR1@{slurm.warning_s}",  # It would kill the other verbs.
        "output": f"{str(run_dir).replace('%', '%%')}/slurm/%j.log",
        "chdir": os.getcwd(),
        "partition": slurm.partition,
        "account": slurm.account,
        "dependency": after or (request.takes_turns and "singleton"),
        "kill-on-invalid-dep": request.after and "yes",
    }
    directives = {name: value and str(value) for name, value in (given | chosen).items() if chosen.get(name, True)}
    for match in filter(None, map(DIRECTIVE.fullmatch, slurm.directives)):
        name, value = match[1], match[2] and re.sub(r"""^(["'])(.*)\1$""", r"\2", match[2])
        replaced = "gpus-per-node" if name == "gres" and "gpu" in (value or "") else _REPLACES.get(name, name)
        if replaced == "gpus-per-node" and request.verb not in ON_ALL_RANKS:  # Its one process takes one GPU or none.
            if not request.gpus:
                continue
            value = re.sub(r"(^|:)\d+$", r"\g<1>1", value or "")
        directives.pop(replaced, None)
        directives[name] = value
    return directives


def _directive(name: str, value: str | None) -> str:
    """sbatch has a parser of its own: it knows quotes and backslashes, and expands nothing."""
    if value is not None and not re.fullmatch(r"[\w%@:,./=+-]+", _printable(value), re.ASCII):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"#SBATCH --{name}" + (f"={value}" if value else "")


def _site(slurm: SlurmConfig, request: Request, environment: Environment) -> list[str]:
    lines = []
    if slurm.modules:
        lines.append("type module >/dev/null 2>&1 || source /etc/profile || true")
        lines += [f"module load {_quoted(module)}" for module in slurm.modules]
    if request.offline and environment.variables.keys().isdisjoint(_MOVE_THE_CACHE):
        lines.append("export HF_HUB_OFFLINE=1")
    if slurm.container:
        lines.append(f"export HF_HUB_CACHE={_quoted(hub.HF_HUB_CACHE)}")
    if slurm.container and str(DATASETS_CACHE) in request.paths:
        lines.append(f"export HF_DATASETS_CACHE={_quoted(str(DATASETS_CACHE))}")
    if environment.file:
        lines.append(f"source {_quoted(str(environment.file))}  # {', '.join(environment.variables)}")
    return lines


def _command(slurm: SlurmConfig, request: Request) -> str:
    own = f"{_quoted(sys.executable)} -P -m ithaca.tools"  # It runs this installation, whatever the job's PATH.
    arguments = " ".join(map(_quoted, [*(f"--plugin={name}" for name in request.plugins), *request.arguments]))
    ranks = f'"${{launch[@]}}" {"ithaca" if slurm.container else own} {request.verb} {arguments}'
    if request.pins:
        remover = [sys.executable, "-P", "-c", _UNPIN] if any(map(in_bucket, request.pins)) else ["rm", "-f"]
        return f"unpin=({' '.join(map(_quoted, remover + request.pins))})\ntrap '\"${{unpin[@]}}\"' EXIT\n{ranks}"
    return f"exec {own} keep {arguments} -- \\\n  {ranks}" if request.verb == "train" else f"exec {ranks}"


def _mounts(asked: list[str], request: Request) -> list[str]:
    """Returns the folders that the job names, at the same paths inside the container, and then the user's mounts."""
    paths = [*filterfalse(in_bucket, request.paths), *(name for name in request.plugins if name.endswith(".py"))]
    folders = {Path.cwd(), request.run_dir}
    for path in paths + [hub.HF_HUB_CACHE] * os.path.exists(hub.HF_HUB_CACHE):
        whole = Path(os.path.abspath(os.path.expanduser(path)))
        folders.add(next(folder for folder in (whole, *whole.parents) if os.path.isdir(folder)))
    folders.discard(Path("/"))
    mounts = []
    for folder in sorted(str(folder) for folder in folders if folders.isdisjoint(folder.parents)):
        if re.search(r"""[,:"\\]""", folder):
            raise Refusal(f'a container cannot mount {folder!r}: it has one of , : " \\. Rename it, or link to it.')
        mounts.append(f"{folder}:{folder}")
    for mount in asked:
        if "," in mount:
            raise Refusal(f"slurm.mounts: {mount!r} has a comma. Give each folder as an entry of its own.")
        mounts.append(mount if ":" in mount else ":".join([os.path.abspath(mount)] * 2))
    return mounts


def _quoted(text: str) -> str:
    return shlex.quote(_printable(text))


def _printable(text: str) -> str:
    if not text.isprintable():
        raise Refusal(
            f"{text!r} has a line break or another unprintable character, which a batch script cannot hold. "
            "Change run.dir, the working directory or the argument that it comes from."
        )
    return text
