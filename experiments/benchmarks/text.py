"""Seeded text of a known length."""

import random

# One token each in the usual tokenizers.
_WORDS = ("time", "year", "people", "way", "day", "thing", "life", "world", "school", "house")
_CYRILLIC_WORDS = ("время", "жизнь", "школа", "слово", "место", "книга", "земля", "вечер")


def words(rng: random.Random, count: int) -> str:
    return " ".join(rng.choices(_WORDS, k=count))


def cyrillic_words(rng: random.Random, count: int) -> str:
    """Russian words of 11 bytes each in UTF-8, counting the space."""
    return " ".join(rng.choices(_CYRILLIC_WORDS, k=count))
