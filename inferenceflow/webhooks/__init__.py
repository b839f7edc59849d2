"""Webhooks that tell customers when a batch ends, following Standard Webhooks."""
