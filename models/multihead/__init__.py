"""A drop-in for `torch.nn.MultiheadAttention`, for sequences that it cannot hold."""
