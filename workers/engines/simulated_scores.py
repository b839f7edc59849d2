"""The simulated engine's answers to /v1/score and /v1/rerank, in vLLM's shapes."""

import time
import uuid
from typing import Annotated, Any

import msgspec


class PairsBody(msgspec.Struct):
    documents: str | Annotated[list[str], msgspec.Meta(min_length=1)]
    queries: list[str] = []
    query: str = ""
    top_n: int = 0

    def pairs(self) -> list[tuple[str, str]]:
        documents = [self.documents] if isinstance(self.documents, str) else self.documents
        queries = self.queries or [self.query]
        return [(queries[n % len(queries)], document) for n, document in enumerate(documents)]

    def answer(self, *, reranks: bool) -> dict[str, Any]:
        """The response's own fields. A pair's score is the share of the query's words in both."""
        pairs, public_id = self.pairs(), f"score-{uuid.uuid4().hex}"
        scores = [_overlap(*pair) for pair in pairs]
        if not reranks:
            data = [{"index": n, "object": "score", "score": s} for n, s in enumerate(scores)]
            return {"id": public_id, "object": "list", "created": int(time.time()), "data": data}
        best = sorted(range(len(pairs)), key=lambda n: -scores[n])[: self.top_n or None]
        results = [
            {
                "index": n,
                "document": {"text": pairs[n][1], "multi_modal": None},
                "relevance_score": scores[n],
            }
            for n in best
        ]
        return {"id": public_id, "results": results}


def _overlap(query: str, document: str) -> float:
    words = set(query.lower().split())
    return len(words.intersection(document.lower().split())) / max(len(words), 1)
