"""How each mixer goes on from a prompt, one token at a time, with a cache that stays spread over the ranks."""
