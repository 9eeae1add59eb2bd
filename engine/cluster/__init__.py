"""Jobs on Slurm: the batch script, the check at each start, and the keeper that requeues."""
