"""The local stack: the whole service as processes on one machine, without Docker."""
