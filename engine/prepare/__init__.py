"""`ithaca prepare` turns text and records into Megatron's token files. Nothing here imports torch."""
