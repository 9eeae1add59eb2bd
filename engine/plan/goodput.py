"""The share of a job's time that goes into steps that are kept, when it saves at intervals and fails at random.

This is Daly's model (Future Generation Computer Systems 22, 2006), with saves that are written in the background.
"""

import math
from typing import NamedTuple


class Interruptions(NamedTuple):
    """Its times are in seconds."""

    pause: float  # Training stands still this long for each save.
    write: float  # A save counts only this long after its pause, when it is whole.
    background: bool  # Training goes on meanwhile.
    restart: float  # It runs from a failure to the next step, and so includes reading the checkpoint.
    between_failures: float  # It is the mean for the whole job.


def training_share(interval: float, times: Interruptions) -> float:
    """`interval` is the training time between two saves. A save that comes due during the last one waits for it."""
    period = times.pause + (max(interval, times.write) if times.background else interval + times.write)
    until_first_save = times.restart + interval + times.pause + times.write
    # Between two failures, a first save becomes whole with this chance, and each further one a period later.
    first_is_whole = math.exp(-until_first_save / times.between_failures)
    saves = first_is_whole / -math.expm1(-period / times.between_failures)
    return saves * interval / times.between_failures
