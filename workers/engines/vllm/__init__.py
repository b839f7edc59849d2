"""The vLLM engine. vLLM's import paths move between releases, so only this package uses them.

vLLM is imported lazily and off the loop: that takes seconds, and heartbeats must continue.
"""
