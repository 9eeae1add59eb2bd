# Llama 3.2 1B from scratch at 8K, on 8 H100s.
# Give it data.train. memory.mode is auto, and `ithaca plan llama3.2-1b-8k` shows what that chooses.
extends: llama3.2-1b
model:
  init_depth_scaling: true
data:
  seq_len: 8K
train:
  global_batch_tokens: 1M
  tokens: 25B
optimizer:
  lr: 6e-4
  warmup_steps: 2000
slurm:
  nodes: 1
  ranks_per_node: 8
