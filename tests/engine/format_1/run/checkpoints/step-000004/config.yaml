# A resolved config: every key, with its value in this run. Train from it as it is, or from an edited copy.
# To take the architecture from another `model.hf`, give that as an override, or delete the architecture's keys.
model:
  model_type: qwen3
  vocab_size: 101
  hidden_size: 8
  intermediate_size: 12
  num_hidden_layers: 1
  num_attention_heads: 2
  num_key_value_heads: 1
  head_dim: 4
  hidden_act: silu
  max_position_embeddings: 131072
  rms_norm_eps: 1.0e-06
  rope_theta: 10000.0
  rope_scaling: null
  sliding_window: null
  layer_types: null
  tie_word_embeddings: false
  attention_bias: false
  mlp_bias: false
  initializer_range: 0.2
  pad_token_id: null
  bos_token_id: null
  eos_token_id: null
  hf: null
  init: random
  init_depth_scaling: false
  init_keep: []
data:
  train:
  - corpus
  valid: []
  tokenizer: null
  seq_len: 32
  shuffle: true
  document_mask: true
  skip_samples: []
parallel:
  tp: 2
  sp: 1
  ring: 1
  ring_mode: p2p
  pp: 1
  pp_interleave: 1
  pp_layers: null
  replicas: 1
train:
  steps: 8
  global_batch: 4
  micro_batch: 2
  seed: 0
  dtype: fp32
  device: cpu
  compile: false
  deterministic: false
  z_loss: 0.0
optimizer:
  lr: 0.001
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-05
  weight_decay: 0.1
  clip_grad: 1.0
  schedule: cosine
  warmup_steps: 4
  min_lr_ratio: 0.1
  decay_share: 0.1
  spike_factor: 9.0
  spike_window: 3
  max_skipped_steps: 5
memory:
  mode: fastest
  recompute_layers: null
  keep_attention_layers: null
  head_groups: null
  overlap_groups: null
  tile_tokens: null
  loss_tile_tokens: null
  reshard: null
  offload_activations: null
  offload_optimizer: null
checkpoint:
  every: 500
  every_minutes: null
  keep: 3
  milestone_every: null
  milestones: []
  background: true
  rollback_to: null
log:
  every: 10
  tensorboard: false
  wandb: null
slurm:
  nodes: 1
  ranks_per_node: 8
  cpus_per_rank: 8
  memory: null
  hardware: auto
  partition: null
  account: null
  name: null
  time: null
  save_s: null
  max_restarts: 3
  container: null
  container_runtime: auto
  mounts: []
  modules: []
  environment: {}
  directives: []
run:
  dir: run
  timeout_s: 600.0
  long_timeout_s: 1800.0
  stop_at_step: 4
