# Llama 3.1 8B from scratch on 64 H100s: 8K, then 128K with a new RoPE, blend and layout, then a cooldown.
# Put your own data in, and run `ithaca plan` or `ithaca submit` on this file. docs/stages.md has the rules.
extends: llama3.1-8b-8k
model: {rope_scaling: null, max_position_embeddings: 8K}
data:
  train: [{path: corpus/web, weight: 0.8}, {path: corpus/code, weight: 0.2}]
optimizer: {schedule: constant}
slurm: {nodes: 8}

stages:
  - name: base
    train: {tokens: 160B}

  - name: long
    model: {rope_theta: 8e6, max_position_embeddings: 128K}
    data:
      seq_len: 128K
      train:
        - {path: corpus/web, weight: 0.3}
        - {path: corpus/code, weight: 0.2}
        - {path: corpus/books, weight: 0.5, min_tokens: 32K}
    parallel: {sp: 8}
    train: {tokens: 20B}
    optimizer: {warmup_steps: 0}

  - name: cooldown
    train: {tokens: 10B}
    optimizer: {schedule: linear, min_lr_ratio: 0}
