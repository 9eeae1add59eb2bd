# Tunes the pretrained Qwen2.5 7B with LoRA at 32K, on one 24 GB card. Give it data.train.
# For conversations, start from the chat model: model.hf=Qwen/Qwen2.5-7B-Instruct.
extends: qwen2.5-7b
model:
  init: pretrained
lora:
  rank: 64
  alpha: 128
data:
  seq_len: 32K
train:
  global_batch: 4
  steps: 500
  dtype: bf16
optimizer:
  lr: 1e-4
  warmup_steps: 20
  weight_decay: 0
memory:
  mode: lean
  offload_activations: true
  offload_optimizer: true
  tile_tokens: 4096
  loss_tile_tokens: 2048
checkpoint:
  every: 50
slurm:
  nodes: 1
  ranks_per_node: 1
