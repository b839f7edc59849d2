"""Connects `providers` (rented machines) to `scheduling` (workers and jobs)."""
