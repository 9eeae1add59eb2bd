"""Attention as a pipeline: head plan, all-to-all, optional ring, kernel."""
