"""Stateful servers on loopback that play the providers, faults included."""
