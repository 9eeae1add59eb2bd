# The same tuning of Qwen2.5 7B at 32K with the frozen linears in 4 bits, for one 16 GB card. Give it data.train.
extends: qwen2.5-7b-lora
lora:
  quantize: nf4
