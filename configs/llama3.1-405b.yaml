# The architecture of Llama 3.1 405B. Every key is spelled out, so the hub is asked only for weights and the tokenizer.
model:
  hf: meta-llama/Llama-3.1-405B
  model_type: llama
  vocab_size: 128256
  hidden_size: 16384
  intermediate_size: 53248
  num_hidden_layers: 126
  num_attention_heads: 128
  num_key_value_heads: 8
  head_dim: null
  hidden_act: silu
  max_position_embeddings: 131072
  rms_norm_eps: 1.0e-5
  rope_theta: 500000
  rope_scaling: {rope_type: llama3, factor: 8.0, low_freq_factor: 1.0, high_freq_factor: 4.0,
                 original_max_position_embeddings: 8192}
  sliding_window: null
  layer_types: null
  tie_word_embeddings: false
  attention_bias: false
  mlp_bias: false
  initializer_range: 0.02
  pad_token_id: null
  bos_token_id: 128000
  eos_token_id: 128001
