"""Starts a job's processes, tells each rank where it is, and ends all of them together."""
