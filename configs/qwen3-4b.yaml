# The architecture of Qwen3 4B. Every key is spelled out, so the hub is asked only for weights and the tokenizer.
model:
  hf: Qwen/Qwen3-4B
  model_type: qwen3
  vocab_size: 151936
  hidden_size: 2560
  intermediate_size: 9728
  num_hidden_layers: 36
  num_attention_heads: 32
  num_key_value_heads: 8
  head_dim: 128
  hidden_act: silu
  max_position_embeddings: 40960
  rms_norm_eps: 1.0e-6
  rope_theta: 1000000
  rope_scaling: null
  sliding_window: null
  layer_types: null
  tie_word_embeddings: true
  attention_bias: false
  mlp_bias: false
  initializer_range: 0.02
  pad_token_id: null
  bos_token_id: 151643
  eos_token_id: 151645
