"""Where a run's first weights come from, and what it inherits with them."""
