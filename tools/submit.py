"""`ithaca submit` checks and queues a job. Standard output gets only the job's id, or with --dry-run the script."""

import hashlib
import json
import os
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import Any, NamedTuple

from ..engine.checkpoint import Checkpoint, pins
from ..engine.checkpoint.folder import has_saved
from ..engine.cluster import inputs, preflight
from ..engine.cluster.commands import cancel, sbatch
from ..engine.cluster.scoring_jobs import script_beside
from ..engine.cluster.script import ON_ALL_RANKS, Request, render
from ..engine.cluster.stages import check_finished_stages
from ..engine.cluster.tasks import check_tasks
from ..engine.config.dump import dump_config, dump_recipe
from ..engine.config.environment import Environment
from ..engine.config.load import load_config, load_config_or_recipe
from ..engine.config.recipe import Recipe
from ..engine.config.revisions import commits_in
from ..engine.config.schema import Config
from ..engine.config.stages import naming
from ..engine.data.tokenizer import open_tokenizer
from ..engine.evaluation.weights import for_its_weights
from ..engine.export.average import last_checkpoints
from ..engine.job.report import say, show
from ..engine.job.team import Team
from ..engine.plan.estimate import changed
from ..engine.storage.locations import checked_location, exists, locate
from ..engine.training.recipe_folder import stage_under_way, write_recipe
from ..engine.training.run_folder import write_in_run_dir
from ..engine.weights.commits import with_commits
from ..engine.weights.inheritance import inherit
from ..models.plugins import named_plugins
from ..parallel_state.errors import Refusal
from ..parallel_state.paths import local_path
from . import evaluate, generate, verify
from .stages import one_stage
from .weights import resolved

ON_DEVICES = (*ON_ALL_RANKS, "plan")
VERBS = (*ON_DEVICES, "export", "checkpoints")
LOOK_AT_WEIGHTS = ("eval", "generate")
LOAD_A_MODEL = ("train", "verify", *LOOK_AT_WEIGHTS)
Parse = Callable[[str, list[str], bool], dict[str, Any]]  # It is `cli._parse`.
Choose = Callable[[Config], dict[str, dict[str, Any]]]  # It plans a config, and returns the keys to freeze.


class Checked(NamedTuple):
    config: Config  # The job gets this one frozen.
    is_ready: bool  # All of the job's inputs are there now.
    planned: Checkpoint | None  # A training job will end with this one.


def submit(
    source: str, overrides: list[str], dry_run: bool, run: str, after: str | None, force: bool, parse: Parse
) -> None:
    verb, options = _split(run)
    if after is not None and not re.fullmatch(r"[0-9]{1,10}([:,][0-9]{1,10})*", after):
        raise Refusal(f"--after {after!r} is not a job's id. Give the number that `ithaca submit` printed, or 12,13.")
    if verb in (*LOOK_AT_WEIGHTS, "export", "checkpoints"):
        source, overrides = one_stage(source, overrides, when_finished=bool(after))
    if verb in LOOK_AT_WEIGHTS:  # The first reading gives the number of ranks, on which the layout depends.
        config = resolved(source, overrides, resolved(source, overrides, ranks=1).slurm.ranks)
        if verb == "eval" and options:
            evaluate.check_for_milestones(config)
    elif verb == "verify":
        config = verify.one_config(source, overrides)
    else:
        config = (load_config_or_recipe if verb == "train" else load_config)(source, overrides)
    choose = partial(preflight.resolve_choices, force=force)
    if isinstance(config, Recipe):
        return _submit_stages(config, dry_run, after, choose)
    gpus, offline = verb in ON_DEVICES and preflight.check_devices(config), False
    if verb in LOAD_A_MODEL:
        config, offline, _ = check_model(config, verb, dry_run, after, choose)
    environment = Environment.of(config.slurm, config.run.dir)
    folder, frozen = Path(os.path.abspath(config.run.dir), "slurm"), dump_config(environment.named_in(config))
    frozen_file = _named_by_content(folder, "config", frozen, ".yaml")
    arguments = _arguments(config, verb, options, str(frozen_file), parse)
    asked = parse(verb, arguments, False)  # A typing error should show now, not after the run that the job waits for.
    if asked.get("nproc") is not None:
        raise Refusal(f"--run {verb}: Slurm starts the ranks, so --nproc cannot. Set slurm.ranks_per_node instead.")
    if verb == "generate":
        _check_generate(asked)
    if verb == "export":
        _check_export(config, asked, dry_run, after)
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
    scoring = _scoring_script(config, request, frozen_file, "", environment) if verb == "train" else {}
    if dry_run:
        return show("\n".join([script, *scoring.values()]), end="")
    environment.write()
    for path, text in {frozen_file: frozen, **scoring}.items():
        write_in_run_dir(path, text)
    show(_pin_and_submit(_named_by_content(folder, verb, script, ".sbatch"), script, needed, holder))


def _check_generate(asked: dict[str, Any]) -> None:
    if asked["overrides"]:
        raise Refusal(f"--run generate has {asked['overrides'][0]!r} among its options. Give key=value after CONFIG.")
    if str(asked["prompt_file"]) == "-":
        raise Refusal("--run generate: a job has no standard input. Give --prompt-file the name of a file.")
    generate.prompt_from(asked["prompt"], asked["prompt_file"], asked["chat"], asked["system"])
    generate.sampling_from(asked["temperature"], asked["top_k"], asked["top_p"], asked["seed"])


def _check_export(config: Config, asked: dict[str, Any], dry_run: bool, after: str | None) -> None:
    if has_saved(config.saves_in):
        with _unless_mended(after):
            inputs.check_export(config, asked["format"].lower(), asked["tokenizer"], fetch_weights=not dry_run)
            last_checkpoints(locate(config.saves_in), asked["average"])
    elif not after:
        say(f"warning: {config.run.dir} has no checkpoint yet. To wait for its job, give --after JOB.")
    if after and asked["average"] > config.checkpoint.keep:
        say(f"warning: --average {asked['average']} may find too few checkpoints, as checkpoint.keep is lower.")


def _submit_stages(given: Recipe, dry_run: bool, after: str | None, choose: Choose) -> None:
    """Stages in a row that ask Slurm for the same share a job. Each other job waits for the one before."""
    first = stage_under_way(given)
    check_finished_stages(given, first, say)
    names, gpus = given.chosen_from(first), {}
    for name in names:
        with naming(name):
            gpus[name] = preflight.check_devices(given.stages[name])
    recipe, planned, offline = replace(given, stages=dict(given.stages)), None, True
    for name in names:
        say(recipe.title(name))
        with naming(name):
            config, is_ready, planned = check_model(given.stages[name], "train", dry_run, after, choose, planned)
        recipe.stages[name], offline = config, offline and is_ready
    last = next(name for name in names if not given.stages[name]._hands_over)  # run.stop_at_step may come early.
    asks = groupby(names[: names.index(last) + 1], lambda name: (given.stages[name].slurm, gpus[name]))
    groups, environments = [list(group) for _, group in asks], _environments(recipe)
    recipe = replace(recipe, stages={name: environments[name].named_in(each) for name, each in recipe.stages.items()})
    folder, frozen = Path(os.path.abspath(recipe.dir), "slurm"), dump_recipe(recipe)
    frozen_file = _named_by_content(folder, "config", frozen, ".yaml")

    def request_for(group: list[str], after: str | None) -> Request:
        return Request(
            verb="train",
            arguments=[str(frozen_file), f"run.stage={json.dumps(group)}"],
            run_dir=folder.parent,
            gpus=gpus[group[0]],
            after=after,
            offline=offline,
            paths=[path for name in group for path in _paths(recipe.stages[name], "train", {})],
            pins=[],
            plugins=named_plugins(),
        )

    def script_for(group: list[str], after: str | None) -> str:
        slurm = max((recipe.stages[name].slurm for name in group), key=lambda slurm: slurm.warning_s)
        return render(request_for(group, after), slurm, environments[group[0]])

    scripts = [script_for(group, "THE_JOB_BEFORE" if group != groups[0] else after) for group in groups]
    scoring = {}
    for name in chain(*groups):
        with naming(name):
            request = request_for([name], None)
            scoring |= _scoring_script(recipe.stages[name], request, frozen_file, name, environments[name])
    if dry_run:
        return show("\n".join([*scripts, *scoring.values()]), end="")
    for environment in environments.values():
        environment.write()
    for path, text in {frozen_file: frozen, **scoring}.items():
        write_in_run_dir(path, text)
    jobs, start = [], recipe.stages[first]
    with ExitStack() as undo:  # Part of a recipe is not what was asked for.
        for group in groups:
            script = script_for(group, jobs[-1] if jobs else after)
            needed = [] if jobs else _needed_checkpoints(start, "train")
            file = _named_by_content(folder, "train", script, ".sbatch")
            with naming(group[0]):
                jobs.append(_pin_and_submit(file, script, needed, start.run.dir))
            undo.callback(cancel, jobs[-1])
            say(f"Job {jobs[-1]} trains {', '.join(group)}")
        write_recipe(recipe)
        undo.pop_all()
    show(jobs[-1])


def _environments(recipe: Recipe) -> dict[str, Environment]:
    """Stages with equal variables share one file."""
    found: dict[str, Environment] = {}
    for name, config in recipe.stages.items():
        own = Environment.of(config.slurm, recipe.dir)
        found[name] = next((each for each in found.values() if each.variables == own.variables), own)
    return found


def _scoring_script(
    config: Config, training: Request, frozen_file: Path, stage: str, environment: Environment
) -> dict[Path, str]:
    """Returns the script that the keeper submits for each milestone, under its path, if the run has chained jobs."""
    if config.eval.milestones != "chained":
        return {}
    keys = ["parallel.replicas=1", "eval.weights=null"]
    arguments = [*training.arguments, *(f"stages.{stage}.{key}" if stage else key for key in keys), "--milestones"]
    request = replace(training, verb="eval", arguments=arguments, after=None, takes_turns=True)
    return {script_beside(frozen_file, stage): render(request, preflight.for_scoring(config).slurm, environment)}


def check_model(
    given: Config, verb: str, dry_run: bool, after: str | None, choose: Choose, earlier: Checkpoint | None = None
) -> Checked:
    """Checks a job's packages, weights, plan and data.

    The checks see what the weights bring, but that is not frozen: the job takes it from the weights that it finds.
    A recipe's later stage starts from `earlier`, which is only planned.
    """
    preflight.check_packages(given, trains=verb == "train")
    config, is_ready, planned, only_looks = given, False, None, verb in LOOK_AT_WEIGHTS
    with _unless_mended(after):
        weights = "init" if verb == "verify" else None
        config, notes = for_its_weights(given, Team()) if only_looks else inherit(given, None, weights, earlier)
        for note in notes:
            say(note)
    # The plan is of a training step, which needs far more memory than an evaluation.
    choices = {} if only_looks else choose(config)
    with _unless_mended(after):
        if verb == "generate":
            open_tokenizer(config.tokenizer)  # The node may be offline, so this fetches it.
        elif verb != "verify":
            check_tasks(config, say, trains=verb == "train", is_submitted=True)
        if earlier:
            planned = inputs.check_stage(changed(config, **choices), earlier, config.slurm.ranks, say)
        else:
            planned = inputs.check_inputs(changed(config, **choices), verb, fetch_weights=not dry_run)
        is_ready = True
    return Checked(with_commits(changed(given, **choices), commits_in(config.model_dump())), is_ready, planned)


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
    if verb not in LOAD_A_MODEL or (verb == "train" and has_saved(config.saves_in)):
        return []
    weights = config.eval.weights if verb in LOOK_AT_WEIGHTS else None
    return [path for path in (config.model.init, weights) if path]


def _pin_and_submit(script_file: Path, script: str, checkpoints: list[str], holder: str | Path) -> str:
    """Returns the job's id. If sbatch refuses, the new pins are removed, and those of earlier submissions stay."""
    write_in_run_dir(script_file, script)
    new = [path for path in checkpoints if (file := pins.lasting_file(path, holder)) and not exists(file)]
    for warning in filter(None, (pins.pin(path, holder) for path in new)):
        say(f"warning: {warning}")
    try:
        job = sbatch(str(script_file))
    except Refusal:
        for path in new:
            pins.unpin(path, holder)
        raise
    say(f"Submitted {script_file}\nIts log is {script_file.parent / job}.log")
    return job


def _split(run: str) -> tuple[str, list[str]]:
    if re.search(r"\bslurm(=|\.environment|\.directives)", run):  # They would stand in the script, and in `ps`.
        raise Refusal("--run has a key of the slurm section among its options. Give it after CONFIG.")
    try:
        verb, *options = shlex.split(run)
    except ValueError:
        verb, options = "", []
    if (verb := verb.lower()) not in VERBS:
        raise Refusal(f"--run {run!r} must be one of {', '.join(VERBS)}, with any options: --run 'export out/hf'.")
    if verb == "generate":  # Its options are text, and no paths.
        return verb, options
    if options and verb in LOAD_A_MODEL and (verb, options) != ("eval", ["--milestones"]):
        raise Refusal(f"--run {run!r}: {verb} takes no options here. Give key=value after CONFIG.")
    for option in options:
        (checked_location if verb == "export" else local_path)(option.removeprefix("--output="), f"--run {verb}")
    return verb, options


def _arguments(config: Config, verb: str, options: list[str], frozen_file: str, parse: Parse) -> list[str]:
    run_dir = os.path.abspath(config.run.dir)
    saved = str(config.checkpoint_dir.resolve()) if config.checkpoint.dir else run_dir
    if verb == "plan":
        hardware = preflight.find_hardware(config.slurm, config.train.device) or preflight.ASSUMED_GPU
        options = [option for option in options if option != "--rehearse"]
        return [frozen_file, f"--ranks={config.slurm.ranks}", f"--hardware={hardware}", "--rehearse", *options]
    if verb == "export" and not parse(verb, [saved, *options], True).get("out_dir"):
        return [saved, os.path.join(run_dir, "export"), *options]
    return [frozen_file if verb in ON_ALL_RANKS else saved, *options]


def _paths(config: Config, verb: str, asked: dict[str, Any]) -> list[str]:
    """Returns what the job reads and writes."""
    written = config.eval.dir if verb == "eval" or (verb == "train" and config.eval.milestones) else asked.get("output")
    if verb == "export":
        written = locate(asked["out_dir"]).resolve().parent
    return [*preflight.paths_of(config), *(str(path) for path in (written, asked.get("prompt_file")) if path)]


def _named_by_content(folder: Path, stem: str, text: str, suffix: str) -> Path:
    """Names a file by its hash, so that no later submission changes what a queued job reads."""
    return folder / f"{stem}-{hashlib.sha256(text.encode()).hexdigest()[:12]}{suffix}"
