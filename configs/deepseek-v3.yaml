# The architecture of DeepSeek-V3. Every key is spelled out, so the hub is asked only for weights and the tokenizer.
# The published multi-token prediction is left out.
model:
  hf: deepseek-ai/DeepSeek-V3
  model_type: deepseek_v3
  vocab_size: 129280
  hidden_size: 7168
  intermediate_size: 18432
  num_hidden_layers: 61
  num_attention_heads: 128
  num_key_value_heads: 128
  head_dim: 64
  q_lora_rank: 1536
  kv_lora_rank: 512
  qk_nope_head_dim: 128
  qk_rope_head_dim: 64
  v_head_dim: 128
  first_k_dense_replace: 3
  n_routed_experts: 256
  n_shared_experts: 1
  num_experts_per_tok: 8
  moe_intermediate_size: 2048
  n_group: 8
  topk_group: 4
  norm_topk_prob: true
  routed_scaling_factor: 2.5
  max_position_embeddings: 163840
  rope_theta: 10000
  rope_scaling:
    rope_type: yarn
    factor: 40
    original_max_position_embeddings: 4096
    beta_fast: 32
    beta_slow: 1
    mscale: 1.0
    mscale_all_dim: 1.0
  rope_interleave: true
  bos_token_id: 0
  eos_token_id: 1
  hidden_act: silu
  rms_norm_eps: 1.0e-6
  sliding_window: null
  layer_types: null
  tie_word_embeddings: false
  attention_bias: false
  mlp_bias: false
  initializer_range: 0.02
  pad_token_id: null
