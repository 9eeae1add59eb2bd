# Extends the pretrained Qwen3.5 9B to 1M, on 8 H100s.
# Give it data.train. memory.mode is auto, and `ithaca plan qwen3.5-9b-1m` shows what that chooses.
extends: qwen3.5-9b
model:
  init: pretrained
  max_position_embeddings: 1048576
  rope_scaling: {rope_type: yarn, factor: 4.0, original_max_position_embeddings: 262144}
data:
  seq_len: 1M
parallel:
  sp: 8
train:
  global_batch_tokens: 4M
  tokens: 2B
optimizer:
  lr: 2e-5
  warmup_steps: 50
checkpoint:
  every: 20
slurm:
  nodes: 1
  ranks_per_node: 8
