"""Gated delta linear attention across the ranks: its convolution, its kernels, and its states on the ring."""
