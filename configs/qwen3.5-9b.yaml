# The architecture of Qwen3.5 9B. Every key is spelled out, so the hub is asked only for weights and the tokenizer.
# The published vision tower and multi-token prediction are left out.
model:
  hf: Qwen/Qwen3.5-9B
  model_type: qwen3_5_text
  vocab_size: 248320
  hidden_size: 4096
  intermediate_size: 12288
  num_hidden_layers: 32
  num_attention_heads: 16
  num_key_value_heads: 4
  head_dim: 256
  full_attention_interval: 4
  full_attention_layers: null
  linear_num_key_heads: 16
  linear_num_value_heads: 32
  linear_key_head_dim: 128
  linear_value_head_dim: 128
  linear_conv_kernel_dim: 4
  max_position_embeddings: 262144
  rope_theta: 10000000
  rope_scaling: null
  partial_rotary_factor: 0.25
  eos_token_id: 248044
  hidden_act: silu
  rms_norm_eps: 1.0e-6
  sliding_window: null
  layer_types: null
  tie_word_embeddings: false
  attention_bias: false
  mlp_bias: false
  initializer_range: 0.02
  pad_token_id: null
  bos_token_id: null
