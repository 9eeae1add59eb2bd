"""`ithaca prepare`: from text and records to Megatron's token files. Nothing here imports torch."""
