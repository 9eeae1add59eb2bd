# The architecture of SmolLM2 135M. Every key is spelled out, so the hub is asked only for weights and the tokenizer.
model:
  hf: HuggingFaceTB/SmolLM2-135M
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
  pad_token_id: null
  bos_token_id: 0
  eos_token_id: 0
