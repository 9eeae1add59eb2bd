# Goes on training the pretrained Llama 3.1 8B at 128K, on 8 H100s.
# Give it data.train. memory.mode is auto, and `ithaca plan llama3.1-8b-128k` shows what that chooses.
extends: llama3.1-8b
model:
  init: pretrained
data:
  seq_len: 128K
parallel:
  sp: 8
train:
  global_batch_tokens: 2M
  tokens: 2B
optimizer:
  lr: 2e-5
  warmup_steps: 50
checkpoint:
  every: 50
slurm:
  nodes: 1
  ranks_per_node: 8
