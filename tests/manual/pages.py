"""The README and the docs, and their blocks of code."""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
_BLOCK = re.compile(r"^(?: *<!-- (.*?) -->\n\s*?)?( *)```(\w*)\n((?s:.*?))^\2```$", re.M)


def page_name(page):
    return str(page.relative_to(ROOT))


def blocks(page):
    """Each one's mark (the comment before it), language and code."""
    found = _BLOCK.findall(page.read_text())
    return [(mark, language, textwrap.dedent(code)) for mark, _, language, code in found]
