"""Any message may quote a file or a file's name, and neither may steer the terminal that shows it."""

import re

# Control characters but tab and newline, those that reverse the text's direction, and bytes that were not UTF-8.
_NOT_TEXT = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escaped(text: str) -> str:
    """Returns `text` with those characters spelled out, as in `\\x1b`."""
    return _NOT_TEXT.sub(lambda found: ascii(found[0])[1:-1], text)
