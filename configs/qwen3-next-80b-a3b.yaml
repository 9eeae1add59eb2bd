# The architecture of Qwen3-Next 80B-A3B.
# Every key is spelled out, so the hub is asked only for weights and the tokenizer.
# The published multi-token prediction is left out.
model:
  hf: Qwen/Qwen3-Next-80B-A3B-Instruct
  model_type: qwen3_next
  vocab_size: 151936
  hidden_size: 2048
  intermediate_size: 5120
  num_hidden_layers: 48
  num_attention_heads: 16
  num_key_value_heads: 2
  head_dim: 256
  full_attention_interval: 4
  full_attention_layers: null
  linear_num_key_heads: 16
  linear_num_value_heads: 32
  linear_key_head_dim: 128
  linear_value_head_dim: 128
  linear_conv_kernel_dim: 4
  num_experts: 512
  num_experts_per_tok: 10
  moe_intermediate_size: 512
  shared_expert_intermediate_size: 512
  norm_topk_prob: true
  decoder_sparse_step: 1
  mlp_only_layers: []
  max_position_embeddings: 262144
  rope_theta: 10000000
  rope_scaling: null
  partial_rotary_factor: 0.25
  bos_token_id: 151643
  eos_token_id: 151645
  hidden_act: silu
  rms_norm_eps: 1.0e-6
  sliding_window: null
  layer_types: null
  tie_word_embeddings: false
  attention_bias: false
  mlp_bias: false
  initializer_range: 0.02
  pad_token_id: null
  router_aux_loss_coef: 0.001
