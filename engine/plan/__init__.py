"""Estimates of a job's memory, traffic and speed. It is plain arithmetic, without torch."""
