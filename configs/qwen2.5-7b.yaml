# The architecture of Qwen2.5 7B. Every key is spelled out, so the hub is asked only for weights and the tokenizer.
model:
  hf: Qwen/Qwen2.5-7B
  model_type: qwen2
  vocab_size: 152064
  hidden_size: 3584
  intermediate_size: 18944
  num_hidden_layers: 28
  num_attention_heads: 28
  num_key_value_heads: 4
  head_dim: null
  hidden_act: silu
  max_position_embeddings: 131072
  rms_norm_eps: 1.0e-6
  rope_theta: 1000000
  rope_scaling: null
  sliding_window: null
  layer_types: null
  tie_word_embeddings: false
  attention_bias: false
  mlp_bias: false
  initializer_range: 0.02
  pad_token_id: null
  bos_token_id: 151643
  eos_token_id: 151643
