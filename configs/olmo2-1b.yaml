# The architecture of OLMo 2 1B. Every key is spelled out, so the hub is asked only for weights and the tokenizer.
model:
  hf: allenai/OLMo-2-0425-1B
  model_type: olmo2
  vocab_size: 100352
  hidden_size: 2048
  intermediate_size: 8192
  num_hidden_layers: 16
  num_attention_heads: 16
  num_key_value_heads: 16
  head_dim: null
  hidden_act: silu
  max_position_embeddings: 4096
  rms_norm_eps: 1.0e-6
  rope_theta: 500000
  rope_scaling: null
  sliding_window: null
  layer_types: null
  tie_word_embeddings: false
  attention_bias: false
  mlp_bias: false
  initializer_range: 0.02
  pad_token_id: 100277
  bos_token_id: null
  eos_token_id: 100257
