# Extends the pretrained Qwen3 30B-A3B to 128K, on 16 H100s.
# Give it data.train. memory.mode is auto, and `ithaca plan qwen3-30b-a3b-128k` shows what that chooses.
extends: qwen3-30b-a3b
model:
  init: pretrained
  max_position_embeddings: 131072
  rope_scaling: {rope_type: yarn, factor: 4.0, original_max_position_embeddings: 32768}
data:
  seq_len: 128K
parallel:
  sp: 8
  ep: 8
train:
  global_batch_tokens: 4M
  tokens: 4B
optimizer:
  lr: 2e-5
  warmup_steps: 50
checkpoint:
  every: 50
slurm:
  nodes: 2
  ranks_per_node: 8
