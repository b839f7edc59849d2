"""Joins `providers`, which knows of machines, to `scheduling`, which knows of workers and jobs."""
