# The architecture of SmolLM3 3B. Every key is spelled out, so the hub is asked only for weights and the tokenizer.
model:
  hf: HuggingFaceTB/SmolLM3-3B
  model_type: smollm3
  vocab_size: 128256
  hidden_size: 2048
  intermediate_size: 11008
  num_hidden_layers: 36
  num_attention_heads: 16
  num_key_value_heads: 4
  head_dim: null
  hidden_act: silu
  max_position_embeddings: 65536
  rms_norm_eps: 1.0e-6
  rope_theta: 5000000
  rope_scaling: null
  sliding_window: null
  layer_types: null
  tie_word_embeddings: true
  attention_bias: false
  mlp_bias: false
  initializer_range: 0.02
  pad_token_id: 128004
  bos_token_id: 128000
  eos_token_id: 128012
  no_rope_layer_interval: 4
  no_rope_layers: null
