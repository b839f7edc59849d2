"""Measured runs of one synthetic batch under one slot policy."""
