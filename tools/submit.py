"""`ithaca submit`. The job's id, or with --dry-run the script, is all that goes to standard output."""

import hashlib
import os
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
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
from . import evaluate

VERBS = (*ON_ALL_RANKS, "plan", "export", "checkpoints")
LOAD_A_MODEL = ("train", "verify", "eval")
Parse = Callable[[str, list[str], bool], dict[str, Any]]  # From a verb and its arguments to its parameters.


def submit(
    source: str, overrides: list[str], dry_run: bool, run: str, after: str | None, force: bool, parse: Parse
) -> None:
    verb, options = _split(run)
    if after is not None and not re.fullmatch(r"[0-9]{1,10}([:,][0-9]{1,10})*", after):
        raise Refusal(f"--after {after!r} is not a job's id. Give the number that `ithaca submit` printed, or 12,13.")
    config, offline = _load(verb, source, overrides), False
    if verb in (*ON_ALL_RANKS, "plan"):
        if config.run.share_gpus:
            raise Refusal("run.share_gpus=true, but `ithaca submit` asks for one GPU a rank. Set it to false.")
        preflight.check_layout(config)
    if verb in LOAD_A_MODEL:
        config, offline = _check_model(config, verb, dry_run, after, force)
    environment = Environment.of(config.slurm, config.run.dir)
    folder, frozen = Path(os.path.abspath(config.run.dir), "slurm"), dump_config(environment.named_in(config))
    frozen_file = _named_by_content(folder, "config", frozen, ".yaml")
    request = _request(config, verb, options, str(frozen_file), parse)
    if verb == "export" and has_saved(config.run.dir):
        with _unless_mended(after):
            asked = _parsed(parse, verb, request.arguments)
            inputs.check_export(config, asked["format"].lower(), asked["tokenizer"], fetch_weights=not dry_run)
    elif verb == "export" and not after:
        say(f"warning: {config.run.dir} has no checkpoint yet. To wait for its job, give --after JOB.")
    # A stage releases its pin once it has saved. Any other job holds one in the name of its config, until it ends.
    needed, holder = _needed_checkpoints(config, verb), config.run.dir if verb == "train" else frozen_file
    pin_files = [str(file) for path in needed if verb != "train" and (file := pins.lasting_file(path, holder))]
    request = replace(
        request,
        after=after and after.replace(",", ":"),
        offline=offline,
        pins=tuple(pin_files),
        plugins=tuple(named_plugins()),
    )
    script = render(config, request, environment)
    if dry_run:
        show(script, end="")
        return
    script_file = _named_by_content(folder, verb, script, ".sbatch")
    environment.write()
    _write(frozen_file, frozen)
    _write(script_file, script)
    with _pinned(needed, holder):
        job = sbatch(str(script_file))
    say(f"Submitted {script_file}\nIts log is {folder / job}.log")
    show(job)


def _check_model(given: Config, verb: str, dry_run: bool, after: str | None, force: bool) -> tuple[Config, bool]:
    """The config to freeze, and whether all of the job's inputs are there now.

    The checks see what the weights bring, but that is not frozen: the job takes it from the weights that it finds.
    """
    if not given.slurm.container:  # which has packages of its own
        check_installed(given)
        if verb == "train":
            check_loggers(given.log)
    preflight.uses_gpus(given)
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


@contextmanager
def _pinned(checkpoints: list[str], holder: str | Path) -> Iterator[None]:
    """The pins stay if the block succeeds, and so does one that an earlier submission made."""
    new = [path for path in checkpoints if (file := pins.lasting_file(path, holder)) and not file.exists()]
    for warning in filter(None, (pins.pin(path, holder) for path in new)):
        say(f"warning: {warning}")
    try:
        yield
    except Refusal:
        for path in new:
            pins.unpin(path, holder)
        raise


def _load(verb: str, source: str, overrides: list[str]) -> Config:
    if verb != "eval":
        return load_config(source, overrides)
    return evaluate.resolved(source, overrides, ranks=evaluate.resolved(source, overrides, ranks=1).slurm.ranks)


def _split(run: str) -> tuple[str, list[str]]:
    if re.search(r"\bslurm(=|\.environment|\.directives)", run):  # they would stand in the script, and in `ps`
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


def _request(config: Config, verb: str, options: list[str], frozen_file: str, parse: Parse) -> Request:
    slurm, run_dir = config.slurm, os.path.abspath(config.run.dir)
    gpus = verb not in ("export", "checkpoints") and preflight.uses_gpus(config)
    if verb in ON_ALL_RANKS:
        arguments = [frozen_file, *options]
        parsed = _parsed(parse, verb, arguments)
        if parsed["nproc"] is not None:
            raise Refusal(f"--run {verb}: Slurm starts the ranks, so --nproc cannot. Set slurm.ranks_per_node instead.")
        output = config.eval.dir if verb == "eval" else parsed.get("output")
        return Request(
            verb=verb,
            arguments=arguments,
            nodes=slurm.nodes,
            tasks_per_node=slurm.ranks_per_node,
            gpus=gpus,
            outputs=(str(output),) if output else (),
        )
    if verb == "plan":
        hardware = preflight.find_hardware(config) or preflight.ASSUMED_GPU
        options = [option for option in options if option != "--rehearse"]
        arguments = [frozen_file, f"--ranks={slurm.ranks}", f"--hardware={hardware}", "--rehearse", *options]
    elif verb == "export" and not _parsed(parse, verb, [run_dir, *options], lenient=True).get("out_dir"):
        arguments = [run_dir, os.path.join(run_dir, "export"), *options]
    else:
        arguments = [run_dir, *options]
    out_dir = _parsed(parse, verb, arguments).get("out_dir")
    outputs = (os.path.dirname(os.path.abspath(out_dir)),) if out_dir else ()
    return Request(verb=verb, arguments=arguments, nodes=1, tasks_per_node=1, gpus=gpus, outputs=outputs)


def _parsed(parse: Parse, verb: str, arguments: list[str], lenient: bool = False) -> dict[str, Any]:
    """As the job will read them: a typing error should show now, not after the run that it waits for."""
    try:
        return parse(verb, arguments, lenient)
    except Refusal as error:
        raise Refusal(f"--run {verb}: {error}") from None


def _named_by_content(folder: Path, stem: str, text: str, suffix: str) -> Path:
    """So that no later submission changes what a queued job reads."""
    return folder / f"{stem}-{hashlib.sha256(text.encode()).hexdigest()[:12]}{suffix}"


def _write(path: Path, text: str) -> None:
    partial = path.with_suffix(f".{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
    except OSError as error:
        raise Refusal(f"cannot write {path}: {error.strerror}. Make room there, or choose another run.dir.") from None
