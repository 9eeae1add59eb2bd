"""Ulysses and ring attention for a Transformers model, in a loop of your own or in its trainers."""
