# Extends the pretrained Qwen3 4B to 128K, on 4 H100s.
# Give it data.train. memory.mode is auto, and `ithaca plan qwen3-4b-128k` shows what that chooses.
extends: qwen3-4b
model:
  init: pretrained
  max_position_embeddings: 131072
  rope_scaling: {rope_type: yarn, factor: 4.0, original_max_position_embeddings: 32768}
data:
  seq_len: 128K
parallel:
  sp: 4
train:
  global_batch_tokens: 1M
  tokens: 1B
optimizer:
  lr: 2e-5
  warmup_steps: 50
checkpoint:
  every: 50
slurm:
  nodes: 1
  ranks_per_node: 4
