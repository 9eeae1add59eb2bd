# Qwen3 235B-A22B from scratch at 8K, on 256 H100s. For more nodes, raise slurm.nodes in steps of 8.
# Give it data.train. memory.mode is auto, and `ithaca plan qwen3-235b-a22b-8k` shows what that chooses.
extends: qwen3-235b-a22b
model:
  init_depth_scaling: true
data:
  seq_len: 8K
parallel:
  pp: 8
  ep: 8
train:
  global_batch_tokens: 16M
  tokens: 1T
optimizer:
  lr: 2e-4
  warmup_steps: 2000
slurm:
  nodes: 32
  ranks_per_node: 8
