# The byte-level model of `tiny` as a Qwen3.5: a layer of linear attention, then one of gated softmax attention.
extends: tiny
model:
  model_type: qwen3_5_text
  full_attention_interval: 2
  linear_num_key_heads: 4
  linear_num_value_heads: 8
  linear_key_head_dim: 16
  linear_value_head_dim: 16
