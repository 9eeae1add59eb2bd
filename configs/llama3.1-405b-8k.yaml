# Llama 3.1 405B from scratch at 8K, on 16,384 H100s, with the layout and the last batch size of arXiv 2407.21783.
# Give it data.train. memory.mode is auto, and `ithaca plan llama3.1-405b-8k` shows what that chooses.
extends: llama3.1-405b
model:
  init_depth_scaling: true
data:
  seq_len: 8K
parallel:
  tp: 8
  pp: 16
  pp_interleave: 7
train:
  global_batch_tokens: 16M
  tokens: 15.6T
optimizer:
  lr: 8.0e-5
  warmup_steps: 8000
slurm:
  nodes: 2048
  ranks_per_node: 8
