"""vLLM, in this process. Its import paths move between releases, so only this package has them.

They are imported late and off the loop: that takes seconds, and heartbeats must flow meanwhile.
"""
