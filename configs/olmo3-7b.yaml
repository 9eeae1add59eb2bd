# The architecture of OLMo 3 7B. Every key is spelled out, so the hub is asked only for weights and the tokenizer.
model:
  hf: allenai/Olmo-3-1025-7B
  model_type: olmo3
  vocab_size: 100278
  hidden_size: 4096
  intermediate_size: 11008
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 32
  head_dim: null
  hidden_act: silu
  max_position_embeddings: 65536
  rms_norm_eps: 1.0e-6
  rope_theta: 500000
  rope_scaling:
    rope_type: yarn
    factor: 8
    original_max_position_embeddings: 8192
  sliding_window: 4096
  layer_types: null
  tie_word_embeddings: false
  attention_bias: false
  mlp_bias: false
  initializer_range: 0.02
  pad_token_id: 100277
  bos_token_id: null
  eos_token_id: 100257
  sliding_window_pattern: 4
  rope_local_base_freq: 500000
