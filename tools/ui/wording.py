"""The engine writes its messages for the command line. Here they get the page's words, and the field they are about."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from ...parallel_state.errors import Refusal

_REWORDINGS = {
    r"""(?m)(^|(?<=: ))override (?:'(?:[^'\\]|\\.)*'|"[^"]*"): """: "",
    r"Change the layout or the nodes, correct slurm\.hardware, or submit with --force\.": "Pick another layout.",
    r", or submit with --force": "",
    r" `ithaca plan --search` finds a layout that does\.": "",
    r"\nThe job's ranks are slurm\.nodes=.*": "",
    r"`ithaca submit` asks": "a Slurm job asks",
    r", or give it with --plugin": "",
    r"\bdata\.seq_len=": "the context length ",
    r"\b(choose another|a new) run\.dir": r"\1 run name",
    r"Input should be (a valid )?": "it must be ",
    r"Field required": "it is missing",
}


class Invalid(Refusal):
    """The page shows this refusal beside one of its fields."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


@contextmanager
def blaming(field: str) -> Iterator[None]:
    try:
        yield
    except Refusal as error:
        raise error if isinstance(error, Invalid) else Invalid(field, str(error)) from None


def in_page_words(message: str) -> str:
    for pattern, words in _REWORDINGS.items():
        message = re.sub(pattern, words, message)
    return message
