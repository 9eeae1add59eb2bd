"""Declares `ithaca prepare` and `ithaca checksum`. The report is all that goes to standard output."""

import os
import re
import signal
import sys
from typing import Annotated

import typer

from ..engine.job.report import show
from ..parallel_state.errors import Refusal


def prepare(
    context: typer.Context,
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT...",
            help="Files, folders or globs of JSON Lines, JSON, Parquet or text, plain, gzip or zstd; "
            "or OWNER/NAME of a data set on the Hugging Face hub.",
        ),
    ],
    tokenizer: Annotated[str, typer.Option(metavar="NAME_OR_DIR", help="A Hugging Face hub id or folder, or `bytes`.")],
    output: Annotated[str, typer.Option(metavar="PREFIX", help="Write PREFIX.bin and PREFIX.idx.")],
    field: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Take this field of each record as text. Default: its conversation, or `text`."
        ),
    ] = None,
    separator: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help=r"Split plain text files into documents here, as in '\n\n'."),
    ] = None,
    bos: Annotated[
        bool | None,
        typer.Option(
            "--bos/--no-bos",
            show_default=False,
            help="Start each document with the tokenizer's BOS, or not. Default: if the tokenizer adds one.",
        ),
    ] = None,
    bos_token: Annotated[str | None, typer.Option(metavar="TOKEN", help="Start each document with this.")] = None,
    eos: Annotated[
        str | None,
        typer.Option(metavar="TOKEN", help="End each document with this. Default: the tokenizer's end of text."),
    ] = None,
    chat_template: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A .jinja file, a folder, a hub id or `plain`. Default: the tokenizer's."),
    ] = None,
    chat_variables: Annotated[
        list[str] | None,
        typer.Option("--chat-variable", metavar="NAME=VALUE", help="Pass this to the chat template. It may repeat."),
    ] = None,
    chat_reasoning: Annotated[
        str | None,
        typer.Option(metavar="HOW", help="For reasoning that the template drops: learn (the default), or as_rendered."),
    ] = None,
    subset: Annotated[str | None, typer.Option(metavar="NAME", help="Of a data set on the hub.")] = None,
    split: Annotated[str | None, typer.Option(metavar="NAME", help="Of a data set on the hub. Default: train.")] = None,
    shard: Annotated[
        str | None, typer.Option(metavar="I/N", help="Do only part I of N equal parts, counted from 0.")
    ] = None,
    workers: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=1024, help="Processes that tokenise. Default: one a core.")
    ] = None,
    skip_broken: Annotated[bool, typer.Option("--skip-broken", help="Count broken records, and go on.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace earlier output.")] = False,
) -> None:
    """Tokenise text or conversations into Megatron .bin and .idx files."""
    from ..engine.data.chat.options import parse_variable
    from ..engine.prepare import conversion

    if chat_reasoning not in (None, "learn", "as_rendered"):
        raise Refusal(f"--chat-reasoning {chat_reasoning!r} must be learn or as_rendered.")
    parsed = {"separator": separator and _parse_separator(separator), "shard": _parse_shard(shard), "inputs": inputs}
    parsed["chat_variables"] = dict(map(parse_variable, chat_variables or []))
    options = conversion.Options(**context.params | parsed)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The workers are processes already.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Exiting removes unfinished files.
    show(conversion.prepare(options))


def checksum(
    sources: Annotated[
        list[str], typer.Argument(metavar="SOURCE...", help="Megatron prefixes, folders or globs, as in data.train.")
    ],
) -> None:
    """Write checksums beside .bin and .idx files, or check the files against theirs."""
    from ..engine.prepare.checksum import checksum

    for line in checksum(sources):
        show(line)


def _parse_separator(text: str) -> str:
    """Expands escapes, and turns every kind of line end into the newline that plain text has once it is read."""
    text = text.replace(r"\r", "\r").replace(r"\n", "\n").replace(r"\t", "\t")
    return re.sub("\r\n?", "\n", text)


def _parse_shard(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"\s*([0-9]{1,5})\s*/\s*([0-9]{1,5})\s*", text)
    if not match or int(match[1]) >= int(match[2]):
        raise Refusal(f"--shard {text!r} must be I/N, with I from 0 to N - 1 and N up to 99999: 0/8 to 7/8, say.")
    return int(match[1]), int(match[2])
