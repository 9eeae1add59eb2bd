"""`ithaca submit` checks and queues a job. Standard output gets only the job's id, or with --dry-run the script."""

import hashlib
import os
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..engine.checkpoint import pins
from ..engine.checkpoint.folder import has_saved
from ..engine.checkpoint.team import Team
from ..engine.cluster import inputs, preflight
from ..engine.cluster.commands import sbatch
from ..engine.cluster.script import ON_ALL_RANKS, Request, render
from ..engine.config.environment import Environment
from ..engine.config.load import dump_config, load_config
from ..engine.config.revisions import commits_in
from ..engine.config.schema import Config
from ..engine.evaluation.weights import for_its_weights
from ..engine.job.report import say, show
from ..engine.plan.estimate import changed
from ..engine.plan.fit import check_installed
from ..engine.watch.loggers import check_loggers
from ..engine.weights.commits import with_commits
from ..engine.weights.inheritance import inherit
from ..models.plugins import named_plugins
from ..parallel_state.errors import Refusal
from ..parallel_state.paths import local_path
from ..parallel_state.textfiles import replace_file
from . import evaluate

ON_DEVICES = (*ON_ALL_RANKS, "plan")
VERBS = (*ON_DEVICES, "export", "checkpoints")
LOAD_A_MODEL = ("train", "verify", "eval")
Parse = Callable[[str, list[str], bool], dict[str, Any]]  # It is `cli._parse`.


def submit(
    source: str, overrides: list[str], dry_run: bool, run: str, after: str | None, force: bool, parse: Parse
) -> None:
    verb, options = _split(run)
    if after is not None and not re.fullmatch(r"[0-9]{1,10}([:,][0-9]{1,10})*", after):
        raise Refusal(f"--after {after!r} is not a job's id. Give the number that `ithaca submit` printed, or 12,13.")
    if verb == "eval":  # The first reading gives the number of ranks, on which the layout depends.
        config = evaluate.resolved(source, overrides, evaluate.resolved(source, overrides, ranks=1).slurm.ranks)
    else:
        config = load_config(source, overrides)
    if verb in ON_DEVICES:
        if config.run.share_gpus:
            raise Refusal("run.share_gpus=true, but `ithaca submit` asks for one GPU a rank. Set it to false.")
        preflight.check_layout(config)
    gpus = verb in ON_DEVICES and preflight.uses_gpus(config.train.device, config.slurm.hardware)
    config, offline = _check_model(config, verb, dry_run, after, force) if verb in LOAD_A_MODEL else (config, False)
    environment = Environment.of(config.slurm, config.run.dir)
    folder, frozen = Path(os.path.abspath(config.run.dir), "slurm"), dump_config(environment.named_in(config))
    frozen_file = _named_by_content(folder, "config", frozen, ".yaml")
    arguments = _arguments(config, verb, options, str(frozen_file), parse)
    asked = parse(verb, arguments, False)  # A typing error should show now, not after the run that the job waits for.
    if asked.get("nproc") is not None:
        raise Refusal(f"--run {verb}: Slurm starts the ranks, so --nproc cannot. Set slurm.ranks_per_node instead.")
    if verb == "export" and has_saved(config.run.dir):
        with _unless_mended(after):
            inputs.check_export(config, asked["format"].lower(), asked["tokenizer"], fetch_weights=not dry_run)
    elif verb == "export" and not after:
        say(f"warning: {config.run.dir} has no checkpoint yet. To wait for its job, give --after JOB.")
    # A stage releases its pin once it has saved. Any other job holds one in the name of its config, until it ends.
    needed, holder = _needed_checkpoints(config, verb), config.run.dir if verb == "train" else frozen_file
    request = Request(
        verb=verb,
        arguments=arguments,
        run_dir=folder.parent,
        gpus=gpus,
        after=after,
        offline=offline,
        paths=_paths(config, verb, asked),
        pins=[str(file) for path in needed if verb != "train" and (file := pins.lasting_file(path, holder))],
        plugins=named_plugins(),
    )
    script = render(request, config.slurm, environment)
    if dry_run:
        show(script, end="")
        return
    script_file = _named_by_content(folder, verb, script, ".sbatch")
    environment.write()
    _write(frozen_file, frozen)
    _write(script_file, script)
    job = _pin_and_submit(script_file, needed, holder)
    say(f"Submitted {script_file}\nIts log is {folder / job}.log")
    show(job)


def _check_model(given: Config, verb: str, dry_run: bool, after: str | None, force: bool) -> tuple[Config, bool]:
    """Returns the config to freeze, and whether all of the job's inputs are there now.

    The checks see what the weights bring, but that is not frozen: the job takes it from the weights that it finds.
    """
    if not given.slurm.container:  # A container has packages of its own.
        check_installed(given)
        if verb == "train":
            check_loggers(given.log)
    config, is_ready = given, False
    with _unless_mended(after):
        weights = "init" if verb == "verify" else None
        config, notes = for_its_weights(given, Team()) if verb == "eval" else inherit(given, weights=weights)
        for note in notes:
            say(note)
    # The plan is of a training step, which needs far more memory than an evaluation.
    choices = preflight.resolve_choices(config, force) if verb != "eval" else {}
    with _unless_mended(after):
        inputs.check_inputs(changed(config, **choices), verb, fetch_weights=not dry_run)
        is_ready = True
    return with_commits(changed(given, **choices), commits_in(config.model_dump())), is_ready


@contextmanager
def _unless_mended(after: str | None) -> Iterator[None]:
    try:
        yield
    except Refusal as error:
        if not after:
            raise
        say(f"warning: this job will be refused unless job {after} mends this: {error}")


def _needed_checkpoints(config: Config, verb: str) -> list[str]:
    """An export reads the run's newest checkpoint, which needs no pin."""
    if verb not in LOAD_A_MODEL or (verb == "train" and has_saved(config.run.dir)):
        return []
    weights = config.eval.weights if verb == "eval" else None
    return [path for path in (config.model.init, weights) if path]


def _pin_and_submit(script: Path, checkpoints: list[str], holder: str | Path) -> str:
    """Returns the job's id. If sbatch refuses, the new pins are removed, and those of earlier submissions stay."""
    new = [path for path in checkpoints if (file := pins.lasting_file(path, holder)) and not file.exists()]
    for warning in filter(None, (pins.pin(path, holder) for path in new)):
        say(f"warning: {warning}")
    try:
        return sbatch(str(script))
    except Refusal:
        for path in new:
            pins.unpin(path, holder)
        raise


def _split(run: str) -> tuple[str, list[str]]:
    if re.search(r"\bslurm(=|\.environment|\.directives)", run):  # They would stand in the script, and in `ps`.
        raise Refusal("--run has a key of the slurm section among its options. Give it after CONFIG.")
    try:
        verb, *options = shlex.split(run)
    except ValueError:
        verb, options = "", []
    if verb.lower() not in VERBS:
        raise Refusal(f"--run {run!r} must be one of {', '.join(VERBS)}, with any options: --run 'export out/hf'.")
    if options and verb.lower() in LOAD_A_MODEL:
        raise Refusal(f"--run {run!r}: {verb} takes no options here. Give key=value after CONFIG.")
    for option in options:
        local_path(option.removeprefix("--output="), f"--run {verb}")
    return verb.lower(), options


def _arguments(config: Config, verb: str, options: list[str], frozen_file: str, parse: Parse) -> list[str]:
    run_dir = os.path.abspath(config.run.dir)
    if verb == "plan":
        hardware = preflight.find_hardware(config.slurm, config.train.device) or preflight.ASSUMED_GPU
        options = [option for option in options if option != "--rehearse"]
        return [frozen_file, f"--ranks={config.slurm.ranks}", f"--hardware={hardware}", "--rehearse", *options]
    if verb == "export" and not parse(verb, [run_dir, *options], True).get("out_dir"):
        return [run_dir, os.path.join(run_dir, "export"), *options]
    return [frozen_file if verb in ON_ALL_RANKS else run_dir, *options]


def _paths(config: Config, verb: str, asked: dict[str, Any]) -> list[str]:
    """Returns what the job reads and writes. A name that is no path here is the hub's, or a word such as `bytes`."""
    model, data = config.model, config.data
    names = model.hf, model.init, config.eval.weights, data.tokenizer, data.chat.template
    read = [name for name in names if name and os.path.exists(os.path.expanduser(name))]
    written = config.eval.dir if verb == "eval" else asked.get("output")
    if verb == "export":
        written = os.path.dirname(os.path.abspath(asked["out_dir"]))
    return [*read, *(source.path for source in (*data.train, *data.valid)), *([str(written)] if written else [])]


def _named_by_content(folder: Path, stem: str, text: str, suffix: str) -> Path:
    """Names a file by its hash, so that no later submission changes what a queued job reads."""
    return folder / f"{stem}-{hashlib.sha256(text.encode()).hexdigest()[:12]}{suffix}"


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, text)
    except OSError as error:
        raise Refusal(f"cannot write {path}: {error.strerror}. Make room there, or choose another run.dir.") from None
