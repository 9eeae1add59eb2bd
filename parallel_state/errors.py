"""The errors that users see without a traceback. They live in the lowest package so that every layer can raise them."""


class Failure(Exception):
    """The job cannot go on, for a reason that the message explains in full: a full disk, a diverged run."""

    exit_code = 1


class Refusal(Failure):
    """Bad input, which a retry cannot mend. The message names the key or file, the values at fault, and a way out."""

    exit_code = 2
