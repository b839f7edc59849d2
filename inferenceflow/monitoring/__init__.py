"""Whether all is well: the figures, the metrics made of them, and the health routes."""
