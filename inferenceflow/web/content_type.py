import re

_BOUNDARY = re.compile(r';\s*boundary\s*=\s*("[^"]*"|[^;"]*)', re.IGNORECASE)


def without_charset(content_type: str) -> str:
    """The Content-Type with no parameter but its boundary.

    Django decodes with any codec that a Content-Type names, before it can report an error.
    """
    boundary = _BOUNDARY.search(content_type)
    return content_type.partition(";")[0] + (boundary[0] if boundary else "")
