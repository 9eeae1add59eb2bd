"""Checks that run the real step: `ithaca verify`, and the rehearsal of a plan."""
