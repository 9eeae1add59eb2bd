"""From a checkpoint to the formats of Transformers, PEFT and Megatron."""
