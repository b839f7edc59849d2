"""Checks that vLLM tokenises as the control plane does, before its token ids are used.

The operator's arguments or the model's own tokenizer code can make vLLM render a prompt
differently. So the first prompt of each kind is also rendered here, and the ids are compared.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from workers.messages import PROMPT_FIELDS, TEXTLESS_FEATURES, Feature

log = logging.getLogger(__name__)

Prompts = list[list[int]]
# Returns vLLM's token ids for an endpoint and a body, or None if ids cannot replace the text.
Render = Callable[[str, dict[str, Any]], Awaitable[Prompts | None]]


class TokenIdCheck:
    def __init__(self, render: Render) -> None:
        self._render = render
        self._agrees: dict[tuple[str, bool], bool] = {}  # Keyed by (endpoint, has_tools).
        self._lock = asyncio.Lock()

    @property
    def features(self) -> list[Feature]:
        agreed = (kind for kind, agrees in self._agrees.items() if agrees)
        return [TEXTLESS_FEATURES[endpoint] for endpoint, has_tools in agreed if not has_tools]

    async def allows(self, endpoint: str, fields: dict[str, Any], prompts: Prompts) -> bool:
        given = next((fields[name] for name in PROMPT_FIELDS if name in fields), None)
        if given is None:
            return True  # The text is left out only after a successful check.
        is_ids = isinstance(given, list) and isinstance(given[0], int | list)
        if is_ids or fields.get("echo"):
            return False  # There is nothing to tokenise, or the text is part of the answer.
        kind = (endpoint, "tools" in fields)
        if kind not in self._agrees:
            async with self._lock:
                if kind not in self._agrees:
                    self._agrees[kind] = await self._compare(endpoint, fields, prompts)
        return self._agrees[kind]

    async def _compare(self, endpoint: str, fields: dict[str, Any], prompts: Prompts) -> bool:
        if await self._render(endpoint, fields) == prompts:
            return True
        log.warning(
            "vLLM tokenises %s requests differently from the control plane, so this worker will "
            "tokenise them again, which is slower. Check its template and tokenizer arguments.",
            endpoint,
        )
        return False
