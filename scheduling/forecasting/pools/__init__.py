"""Feeds the placement policy from the database, and stores what it decides."""
