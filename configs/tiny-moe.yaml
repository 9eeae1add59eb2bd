# The byte-level model of `tiny` with 16 experts in each layer, of which a token uses 4. Try it with parallel.ep=2.
extends: tiny
model:
  model_type: qwen3_moe
  num_experts: 16
  num_experts_per_tok: 4
  moe_intermediate_size: 96
