# Tunes SmolLM2 135M Instruct with LoRA on a few short conversations. A CPU is enough. Give it data.train.
model:
  hf: HuggingFaceTB/SmolLM2-135M-Instruct
  init: pretrained
  model_type: llama
  vocab_size: 49152
  hidden_size: 576
  intermediate_size: 1536
  num_hidden_layers: 30
  num_attention_heads: 9
  num_key_value_heads: 3
  head_dim: null
  hidden_act: silu
  max_position_embeddings: 8192
  rms_norm_eps: 1.0e-5
  rope_theta: 100000
  rope_scaling: null
  sliding_window: null
  layer_types: null
  tie_word_embeddings: true
  attention_bias: false
  mlp_bias: false
  initializer_range: 0.041666666666666664
  pad_token_id: 2
  bos_token_id: 1
  eos_token_id: 2
lora:
  rank: 8
  alpha: 16
data:
  seq_len: 1024
train:
  global_batch: 1
  steps: 50
optimizer:
  lr: 1e-3
  warmup_steps: 2
  weight_decay: 0
slurm:
  nodes: 1
  ranks_per_node: 1
