"""A pooled worker: it runs a worker of one model as its child, and replaces it to swap models."""
