"""The stored formats of experiments: corpora, proposals and recordings."""
