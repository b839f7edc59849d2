"""Benchmarks, each on a temporary stack. Speeds are compared side by side in one run."""
