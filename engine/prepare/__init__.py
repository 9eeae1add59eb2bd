"""`ithaca prepare` turns text and conversations into Megatron's token files. Text needs no torch."""
