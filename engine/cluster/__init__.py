"""Runs jobs on Slurm: it writes the batch script, checks the nodes at each start, and requeues."""
