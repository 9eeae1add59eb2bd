"""The acceptance test that `make gpu` runs: python -m benchmarks.acceptance. docs/doctor.md describes it."""
