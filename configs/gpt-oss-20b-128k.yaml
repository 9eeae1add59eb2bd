# Goes on training the pretrained gpt-oss-20b at 128K, on 8 H100s.
# Give it data.train. memory.mode is auto, and `ithaca plan gpt-oss-20b-128k` shows what that chooses.
extends: gpt-oss-20b
model:
  init: pretrained
data:
  seq_len: 128K
parallel:
  sp: 8
  ep: 8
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
