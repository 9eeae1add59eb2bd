"""A job's processes: where each rank is, how it starts, and how all of them end together."""
