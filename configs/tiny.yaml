# A byte-level model that trains on a laptop in about a minute, on text that every Python installation has.
model:
  model_type: llama
  vocab_size: 257  # the bytes 0 to 255, and the end of a document
  eos_token_id: 256
  hidden_size: 128
  intermediate_size: 384
  num_hidden_layers: 2
  num_attention_heads: 8
  num_key_value_heads: 4
data:
  train: [python-stdlib]
  tokenizer: bytes
  seq_len: 256
train:
  steps: 200
  global_batch: 8
  micro_batch: 4
optimizer:
  lr: 3e-3
  warmup_steps: 20
