"""Estimates of a job's memory, traffic and speed. All but the rehearsal is plain arithmetic, without torch."""

from .settled import Settled, settle

__all__ = ["Settled", "settle"]
