"""One training step in each system, from the same weights and on the same tokens."""
