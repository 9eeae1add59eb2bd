# Qwen3 30B-A3B from scratch at 8K, on 8 H100s. For more nodes, raise slurm.nodes.
# Give it data.train. memory.mode is auto, and `ithaca plan qwen3-30b-a3b-8k` shows what that chooses.
extends: qwen3-30b-a3b
model:
  init_depth_scaling: true
data:
  seq_len: 8K
parallel:
  ep: 8
train:
  global_batch_tokens: 4M
  tokens: 160B
optimizer:
  lr: 3e-4
  warmup_steps: 2000
slurm:
  nodes: 1
  ranks_per_node: 8
