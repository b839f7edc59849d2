"""The routes for single requests: calls that wait, and background responses."""
