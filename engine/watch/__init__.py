"""Reports a run's progress: on the terminal, in `metrics.jsonl`, and to TensorBoard and wandb."""
