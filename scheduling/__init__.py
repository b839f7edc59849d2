"""Batch jobs, from an uploaded file to result files, and the workers that run them."""
