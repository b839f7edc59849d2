"""Placement: which model each pooled worker holds, and when it swaps or unloads."""
