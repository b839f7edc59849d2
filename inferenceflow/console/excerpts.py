"""Customers' text, cut to a length that a page can show."""

_UNSTORABLE = dict.fromkeys([0, *range(0xD800, 0xE000)], "\ufffd")


def excerpt(text: str, length: int) -> str:
    """The text's start and end, without the characters that PostgreSQL or UTF-8 cannot hold.

    The end is kept because prompts often differ only there.
    """
    if len(text) > length:
        text = f"{text[: length // 2]} […] {text[-length // 2 :]}"
    return text.replace("\0", "\ufffd") if text.isascii() else text.translate(_UNSTORABLE)
