# Goes on training the pretrained Qwen2.5 72B at 128K, on 64 H100s.
# Give it data.train. memory.mode is auto, and `ithaca plan qwen2.5-72b-128k` shows what that chooses.
extends: qwen2.5-72b
model:
  init: pretrained
data:
  seq_len: 128K
parallel:
  tp: 2
  sp: 4
train:
  global_batch_tokens: 4M
  tokens: 4B
optimizer:
  lr: 1e-5
  warmup_steps: 50
checkpoint:
  every: 50
slurm:
  nodes: 8
  ranks_per_node: 8
