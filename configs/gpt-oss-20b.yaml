# The architecture of gpt-oss-20b. Every key is spelled out, so the hub is asked only for weights and the tokenizer.
model:
  hf: openai/gpt-oss-20b
  model_type: gpt_oss
  vocab_size: 201088
  hidden_size: 2880
  intermediate_size: 2880
  num_hidden_layers: 24
  num_attention_heads: 64
  num_key_value_heads: 8
  head_dim: 64
  num_local_experts: 32
  num_experts_per_tok: 4
  swiglu_alpha: 1.702
  swiglu_limit: 7.0
  router_aux_loss_coef: 0.9
  max_position_embeddings: 131072
  rms_norm_eps: 1.0e-5
  rope_theta: 150000
  rope_scaling:
    rope_type: yarn
    factor: 32
    original_max_position_embeddings: 4096
    beta_fast: 32
    beta_slow: 1
    truncate: false
  sliding_window: 128
  layer_types: null
  pad_token_id: 199999
  eos_token_id: 200002
  hidden_act: silu
  tie_word_embeddings: false
  attention_bias: true
  mlp_bias: false
  initializer_range: 0.02
  bos_token_id: null
