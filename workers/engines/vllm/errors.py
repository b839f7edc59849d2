"""vLLM's start-up errors, in few enough words for one sentence."""


def gist(error: BaseException) -> str:
    """The first sentence, without pydantic's preamble."""
    text = " ".join(str(error).split()).rpartition("Value error, ")[2]
    return text.partition(". ")[0][:300].rstrip(".") or type(error).__name__
