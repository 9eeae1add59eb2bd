"""The errors that users see without a traceback. They live in the lowest package so that every layer can raise them."""

from .escapes import escaped


class Failure(Exception):
    """The job cannot go on, for a reason that the message explains in full: a full disk, a diverged run."""

    exit_code = 1

    def __str__(self) -> str:
        return escaped(super().__str__())


class Refusal(Failure):
    """Bad input, which a retry cannot mend. The message names the key or file, the values at fault, and a way out."""

    exit_code = 2


class Interrupted(Failure):
    """The job was asked to stop while it scored or generated. All ranks raise it together."""
