# Llama 3.1 70B from scratch at 8K, on 64 H100s. For more nodes, add parallel.replicas.
# Give it data.train. memory.mode is auto, and `ithaca plan llama3.1-70b-8k` shows what that chooses.
extends: llama3.1-70b
model:
  init_depth_scaling: true
data:
  seq_len: 8K
parallel:
  tp: 4
train:
  global_batch_tokens: 4M
  tokens: 1.4T
optimizer:
  lr: 1.5e-4
  warmup_steps: 2000
slurm:
  nodes: 8
  ranks_per_node: 8
