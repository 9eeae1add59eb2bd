#!/bin/bash
# `ithaca prepare` as a job array, one shard a task. Submit it again to redo only the shards that are not finished.
# By hand: sbatch --array=0-63 prepare.sbatch INPUT... --tokenizer NAME_OR_DIR --output PREFIX
#SBATCH --job-name=ithaca-prepare
#SBATCH --array=0-15
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=16
#SBATCH --mem-per-cpu=1G
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=ithaca-prepare-%A_%a.log
set -e

# The site's modules and environment.

# There are as many shards as tasks. To run some alone: SHARDS=64 sbatch --array=3,17 prepare.sbatch ...
if [[ -z $SHARDS && $((SLURM_ARRAY_TASK_MAX + 1)) != "$SLURM_ARRAY_TASK_COUNT" ]]; then
  echo "error: the array is not 0 to N-1. Set SHARDS to the number of shards in all." >&2
  exit 2
fi

exec ithaca prepare --shard "$SLURM_ARRAY_TASK_ID/${SHARDS:-$SLURM_ARRAY_TASK_COUNT}" \
  --workers "${SLURM_CPUS_PER_TASK:-1}" "$@"
