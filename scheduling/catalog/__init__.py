"""The served models: where they come from, their revisions and what they can do."""
