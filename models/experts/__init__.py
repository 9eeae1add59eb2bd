"""How ranks run a mixture of experts: routing, the exchange of tokens, and the grouped matmuls."""
