"""Translates between a run's keys for conversations and the options of `ithaca prepare`."""

import json
import os
import re
import shlex
from contextlib import suppress

from ....parallel_state.errors import Refusal
from ..boundaries import AUTO, NONE
from .template import ChatTokenizer

OPTIONS = {
    "data.chat.template": "--chat-template",
    "data.chat.variables": "--chat-variable",
    "data.chat.reasoning": "--chat-reasoning",
    "data.tokenizer": "--tokenizer",
    "data.bos": "--bos-token",
    "data.eos": "--eos",
}


def in_options(message: str) -> str:
    """Rewords advice that names a run's keys for a user of `ithaca prepare`."""
    return re.sub(
        rf"(?<![\w/.-])(?:{'|'.join(map(re.escape, OPTIONS))})(?![\w-])", lambda key: OPTIONS[key[0]], message
    )


def parse_variable(text: str) -> tuple[str, bool | int | str]:
    name, is_pair, value = text.partition("=")
    if not (is_pair and name.strip().isidentifier()):
        raise Refusal(f"--chat-variable {text!r} must be NAME=VALUE, such as enable_thinking=false.")
    with suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(value), bool | int | str):
            return name.strip(), parsed
    return name.strip(), value


def advice_to_prepare(source: str, tokenizer: ChatTokenizer) -> str:
    """Gives the command that prepares a source as this run would read it."""
    settings, (bos, eos) = tokenizer.settings, tokenizer.ends
    stem = re.match(r"[\w-]*", os.path.basename(source.rstrip("/")))
    output = f"prepared/{(stem and stem[0].strip('-')) or 'conversations'}"
    words = ["ithaca", "prepare", source, "--tokenizer", tokenizer.source, "--output", output]
    words += ["--chat-template", settings.template] if settings.template else []
    for name, value in settings.variables.items():
        words += ["--chat-variable", f"{name}={json.dumps(value, ensure_ascii=False)}"]
    words += ["--chat-reasoning", settings.reasoning] * (settings.reasoning != "learn")
    words += ["--skip-broken"] * (settings.broken == "skip")
    words += [] if bos == AUTO else ["--no-bos"] if bos == NONE else ["--bos-token", bos]
    words += ["--eos", eos] * (eos != AUTO)
    advice = f"Run `{shlex.join(words)}` once, and name {output} in its place."
    if not settings.template and settings._inherited_template not in (None, tokenizer.own_template):
        advice += " The weights have a chat template of their own: export them, and add --chat-template EXPORT."
    return advice
