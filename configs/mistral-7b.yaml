# The architecture of Mistral 7B v0.1. Every key is spelled out, so the hub is asked only for weights and the tokenizer.
model:
  hf: mistralai/Mistral-7B-v0.1
  model_type: mistral
  vocab_size: 32000
  hidden_size: 4096
  intermediate_size: 14336
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 8
  head_dim: null
  hidden_act: silu
  max_position_embeddings: 32768
  rms_norm_eps: 1.0e-5
  rope_theta: 10000
  rope_scaling: null
  sliding_window: 4096
  layer_types: null
  tie_word_embeddings: false
  attention_bias: false
  mlp_bias: false
  initializer_range: 0.02
  pad_token_id: null
  bos_token_id: 1
  eos_token_id: 2
