"""What `ithaca generate` is asked for. The command line checks it before any rank starts, so it imports no torch."""

from typing import NamedTuple

from .sampling import Sampling


class Prompt(NamedTuple):
    text: str
    chat: bool | None = None  # By default it is a user's turn if the weights were tuned on conversations.
    system: str | None = None


class Request(NamedTuple):
    prompt: Prompt
    max_tokens: int
    sampling: Sampling
    as_json: bool
