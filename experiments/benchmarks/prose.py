"""Seeded text of a known length."""

import random

# One token each in the usual tokenizers.
_WORDS = ("time", "year", "people", "way", "day", "thing", "life", "world", "school", "house")


def words(draw: random.Random, count: int) -> str:
    return " ".join(draw.choices(_WORDS, k=count))
