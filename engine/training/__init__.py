"""The loop, its resuming and its guards."""
