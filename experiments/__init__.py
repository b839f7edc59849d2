"""Experiments, drills and the simulator. Nothing imports this package."""
