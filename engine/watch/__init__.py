"""What a run shows of itself: the terminal, `metrics.jsonl`, TensorBoard and wandb."""
