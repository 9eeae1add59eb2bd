"""Declares the verbs of `ithaca`. A verb's module is imported when it runs, so that help comes at once."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from ..engine.config.other_trainers import about_verb
from ..engine.job.report import say, show, show_error
from ..engine.storage.locations import location_parser
from ..parallel_state.errors import Failure, Refusal
from ..parallel_state.paths import path_parser
from .prepare import checksum, prepare


class _Verbs(TyperGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] not in self.commands and (answer := about_verb(args[0])):
            raise Refusal(f"{args[0][:100]!r} is not a verb: {answer}. See `ithaca --help`.")
        return super().resolve_command(ctx, args)


app = typer.Typer(
    cls=_Verbs, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)


def _argument(metavar: str, help: str, **settings: Any) -> Any:
    return typer.Argument(metavar=metavar, help=help, **settings)


def _location(metavar: str, help: str) -> Any:
    return _argument(metavar, help, parser=location_parser(metavar))


def _path(metavar: str, help: str) -> Any:
    return _argument(metavar, help, parser=path_parser(metavar.strip("[]")))


def _option(metavar: str, help: str, **settings: Any) -> Any:
    return typer.Option(metavar=metavar, help=help, **settings)


Source = Annotated[str, _argument("CONFIG", "A YAML file or a preset's name.")]
SourceOrRun = Annotated[str, _argument("CONFIG", "A YAML file, a preset's name, or a run's folder.")]
Overrides = Annotated[list[str] | None, _argument("[key=value ...]", "Changes to the config. A value is YAML.")]
Nproc = Annotated[int | None, _option("N", "Start N local ranks. Default: one rank, or the job of torchrun or srun.")]


def _add_plugins(names: list[str] | None) -> None:
    if names:
        from ..models.plugins import add_plugins

        add_plugins(names)


# Plugins are imported when a config is first read, by which time a verb has blocked the signals that it must survive.
Plugins = Annotated[
    list[str] | None,
    typer.Option("--plugin", metavar="FILE|MODULE", callback=_add_plugins, help="Load a plugin. It may be repeated."),
]


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        show(f"ithaca {version('ithaca')}")
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"]})
def _ithaca(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
    _: Plugins = None,
) -> None:
    """A Megatron-style pretraining engine for long context. Try: ithaca train tiny --nproc 2"""


@app.command()
def train(config: Source, overrides: Overrides = None, nproc: Nproc = None, _: Plugins = None) -> None:
    """Train, or resume if run.dir has checkpoints."""
    from .train import train

    train(config, overrides or [], nproc)


app.command()(prepare)  # Its many options stand in its own file.
app.command()(checksum)


@app.command("eval")
def evaluate(
    config: SourceOrRun,
    overrides: Overrides = None,
    milestones: Annotated[
        bool, typer.Option("--milestones", help="Score each milestone that lacks scores, into the run's charts.")
    ] = False,
    nproc: Nproc = None,
    _: Plugins = None,
) -> None:
    """Measure perplexity and passkey retrieval, or run benchmarks."""
    from .evaluate import evaluate

    evaluate(config, overrides or [], nproc, milestones)


@app.command()
def generate(
    config: Annotated[str, _argument("CONFIG_OR_RUN", "A run, a checkpoint, a config, or a Hugging Face model.")],
    overrides: Overrides = None,
    prompt: Annotated[str | None, _option("TEXT", "What the model continues, or answers.")] = None,
    prompt_file: Annotated[
        Path | None, _option("FILE", "A text file that holds the prompt.", parser=path_parser("--prompt-file"))
    ] = None,
    max_tokens: Annotated[int, _option("N", "Stop after this many new tokens.", min=1, max=2**24)] = 128,
    temperature: Annotated[float | None, _option("T", "Sample at this temperature. Default: greedy.")] = None,
    top_k: Annotated[int | None, _option("K", "Sample from the K likeliest tokens.", min=1)] = None,
    top_p: Annotated[float | None, _option("P", "Sample from the likeliest tokens that add up to P.")] = None,
    seed: Annotated[int | None, _option("S", "Another seed gives another sample. Default: 0.", min=0)] = None,
    chat: Annotated[
        bool | None,
        typer.Option("--chat/--no-chat", help="Use the chat template. Default: if a run was tuned on conversations."),
    ] = None,
    system: Annotated[str | None, _option("TEXT", "A system prompt. It implies --chat.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object at the end instead.")] = False,
    nproc: Nproc = None,
    _: Plugins = None,
) -> None:
    """Continue a prompt, to see what a model has learned."""
    from .generate import Request, generate, prompt_from, sampling_from

    asked, sampling = prompt_from(prompt, prompt_file, chat, system), sampling_from(temperature, top_k, top_p, seed)
    generate(config, overrides or [], nproc, Request(asked, max_tokens, sampling, as_json))


@app.command()
def plan(
    config: Source,
    overrides: Overrides = None,
    ranks: Annotated[int | None, _option("N", "How many ranks the job has.")] = None,
    hardware: Annotated[
        str | None,
        _option("NAME|FILE", "h100, h200, a100, a100-40gb, rtx4090 or cpu. Default: slurm.hardware, else h100."),
    ] = None,
    search: Annotated[bool, typer.Option("--search", help="Try every layout and memory mode.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    rehearse: Annotated[bool, typer.Option("--rehearse", help="Run one rank's step here, and measure it.")] = False,
    strict: Annotated[
        bool, typer.Option("--strict", help="Open the data and the weights too, and exit with 2 if it does not fit.")
    ] = False,
    storage_gb_per_s: Annotated[
        float | None, _option("RATE", "What all ranks together write or read. Default: 1 for each node.")
    ] = None,
    gpu_mtbf_hours: Annotated[
        float | None, _option("H", "One GPU's mean time between failures. Default: Llama 3's, 50,677.")
    ] = None,
    restart_minutes: Annotated[
        float | None, _option("M", "From a failure to the next step, without reading the checkpoint. Default: 5.")
    ] = None,
    _: Plugins = None,
) -> None:
    """Estimate a job's memory, speed and GPU-hours before it runs."""
    from .plan import plan

    site = {"storage_gb_per_s": storage_gb_per_s, "gpu_mtbf_hours": gpu_mtbf_hours, "restart_minutes": restart_minutes}
    plan(config, overrides or [], ranks, hardware, search, as_json, rehearse, strict, **site)


@app.command()
def submit(
    config: Source,
    overrides: Overrides = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check, and print the script. Submit nothing.")] = False,
    run: Annotated[
        str, _option("VERB", "train, verify, eval, generate, doctor, plan, export or checkpoints, with options.")
    ] = "train",
    after: Annotated[str | None, _option("JOB", "Start when this job has succeeded.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Submit although the plan does not fit.")] = False,
    _: Plugins = None,
) -> None:
    """Check a run and queue it on Slurm. Prints the job's id."""
    from .submit import submit

    submit(config, overrides or [], dry_run, run, after, force, _parse)


@app.command(context_settings={"allow_interspersed_args": False})
def keep(
    config: Source,
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[key=value ...] -- COMMAND")] = None,
    _: Plugins = None,
) -> None:
    """In a batch script: run COMMAND, and requeue the job if needed."""
    from .keep import keep

    keep([config, *(arguments or [])], _parse)


@app.command()
def verify(config: Source, overrides: Overrides = None, nproc: Nproc = None, _: Plugins = None) -> None:
    """Compare this layout's loss and gradients with one rank's."""
    from .verify import verify

    verify(config, overrides or [], nproc)


@app.command()
def export(
    source: Annotated[Any, _location("RUN_OR_CHECKPOINT", "A run's folder, its checkpoint.dir, or one checkpoint.")],
    out_dir: Annotated[Any, _location("OUT_DIR", "The folder to write, or s3://BUCKET/PATH.")],
    format: Annotated[str, _option("FORMAT", "hf, hf-fused (experts in one tensor), megatron or peft.")] = "hf",
    dtype: Annotated[str | None, _option("D", "The weights' type. Default: the run's; fp32 if adapters merge.")] = None,
    tokenizer: Annotated[str | None, _option("NAME|none", "The run's tokenizer, if its checkpoint lacks it.")] = None,
    average: Annotated[int, _option("N", "Write the mean of the last N checkpoints.", min=1)] = 1,
    _: Plugins = None,
) -> None:
    """Write weights for Transformers, Megatron or PEFT."""
    from ..engine.export.export import export
    from .stages import newest_stage

    source = newest_stage(source)
    show(f"Exported {export(source, out_dir, format, dtype, say, tokenizer, average)} to {out_dir}")


@app.command()
def compare(
    runs: Annotated[list[Path], _path("RUN...", "Runs' folders, or folders that hold runs.")], _: Plugins = None
) -> None:
    """Show runs side by side, with the keys in which they differ."""
    from .compare import compare

    compare(runs)


@app.command()
def checkpoints(
    run_dir: Annotated[Any, _location("RUN_DIR", "A run's folder, or its checkpoint.dir.")],
    verify: Annotated[bool, typer.Option("--verify", help="Read every file and check its checksum.")] = False,
    _: Plugins = None,
) -> None:
    """List a run's checkpoints."""
    from ..models.plugins import load_plugins
    from .checkpoints import checkpoints

    load_plugins()
    checkpoints(run_dir, verify)


@app.command()
def samples(
    config: SourceOrRun,
    step: Annotated[int, _option("N", "The step, counted from 1.")],
    overrides: Overrides = None,
    _: Plugins = None,
) -> None:
    """Show which samples and documents a step holds."""
    from .samples import samples

    samples(config, overrides or [], step)


@app.command()
def doctor(
    arguments: Annotated[list[str] | None, _argument("[CONFIG] [key=value ...]", "What the job will run.")] = None,
    nproc: Nproc = None,
    output: Annotated[Path | None, _option("FILE", "Write a file for `plan`.", parser=path_parser("--output"))] = None,
    _: Plugins = None,
) -> None:
    """Check and measure the devices, the kernels and the links."""
    from .doctor import doctor

    doctor(arguments or [], nproc, output)


@app.command()
def ui(
    runs_dir: Annotated[Path, _path("[RUNS_DIR]", "The folder of the runs.")] = Path("runs"),
    port: Annotated[int | None, _option("P", "Default: 8765, or any free port.", min=0, max=65535)] = None,
    _: Plugins = None,
) -> None:
    """Plan, launch and watch runs in a browser."""
    from .ui import ui

    ui(runs_dir, port)


def _parse(verb: str, arguments: list[str], lenient: bool = False) -> dict[str, Any]:
    """Returns the parameters that another verb would get from these arguments."""
    command = typer.main.get_group(app).commands[verb]
    try:
        return command.make_context(verb, list(arguments), resilient_parsing=lenient).params
    except Refusal:
        raise
    except Exception as error:  # Typer's usage errors have no public class.
        reason = getattr(error, "format_message", error.__str__)()
        raise Refusal(f"ithaca {verb}: {reason.rstrip('.')}. See `ithaca {verb} --help`.") from None


def main() -> None:
    try:
        app(prog_name="ithaca")
    except Failure as failure:
        from ..engine.job.placement import Placement
        from ..engine.job.status import Status, tell_keeper

        if failure.exit_code == Refusal.exit_code:
            tell_keeper(Status.REFUSED)
        place = None
        with suppress(Failure):
            place = Placement.from_environment(os.environ)
        show_error(str(failure), first=place is None or place.rank == 0)  # Every rank refuses the same config.
        sys.exit(failure.exit_code)
