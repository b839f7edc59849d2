"""Seeded text of a known length."""

import random

# One token each in the usual tokenizers.
_WORDS = ("time", "year", "people", "way", "day", "thing", "life", "world", "school", "house")
_CYRILLIC_WORDS = ("время", "жизнь", "школа", "слово", "место", "книга", "земля", "вечер")


def words(draw: random.Random, count: int) -> str:
    return " ".join(draw.choices(_WORDS, k=count))


def cyrillic_words(draw: random.Random, count: int) -> str:
    """Each takes 11 bytes, with its space."""
    return " ".join(draw.choices(_CYRILLIC_WORDS, k=count))
