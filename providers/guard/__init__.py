"""Deletes one pod at a budget or a time limit. It needs no Django, database or Celery."""

from providers.guard.cli import main

__all__ = ["main"]
