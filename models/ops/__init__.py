"""The operations that sublayers are made of: parallel linears, FP8, NF4, norms and rotary positions."""
