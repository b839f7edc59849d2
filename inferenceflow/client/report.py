"""What `run` prints when a batch has ended."""

import textwrap
from typing import Any

from openai.types import Batch

from billing.money import format_usd
from inferenceflow.client.batches import Totals, extension
from inferenceflow.output.terminal import printable
from inferenceflow.tables.answers import Answer

_PROMPT_WIDTH = 200


def exchange(request: dict[str, Any], outcome: dict[str, Any]) -> str:
    """Format one line's prompt with its answer or its error."""
    asked = textwrap.shorten(question(request), _PROMPT_WIDTH, placeholder=" ...")
    answer = textwrap.indent(_shown(Answer.of(outcome)), "    ")
    return printable(f"[{outcome.get('custom_id') or 'no id'}] {asked}\n{answer}\n")


def bill(batch: Batch) -> str:
    totals = Totals.of(batch)
    codes = extension(batch).get("errors_by_code") or {}
    causes = ", ".join(f"{count:,} {code}" for code, count in codes.items())
    answered = f"{totals.answered:,} of {totals.lines:,} lines answered"
    failed = f"; {totals.failed:,} failed, free of charge ({causes})" if totals.failed else ""
    return (
        f"{batch.id} {batch.status}: {answered}{failed}\n"
        f"Bill: {format_usd(totals.cost_micro_usd)} for {totals.input_tokens:,} input and"
        f" {totals.output_tokens:,} output tokens of {batch.model}"
    )


def failure(batch: Batch) -> str:
    errors = (batch.errors.data if batch.errors else None) or []
    lines = [f"{batch.id} failed, and cost nothing:"]
    for error in errors:
        place = f"line {error.line}: " if error.line else ""
        lines.append(f"  {place}{error.message} ({error.code})")
    if offer := extension(batch).get("counter_offer"):
        lines.append(f"To take the offer, run it again with --window {offer}")
    return printable("\n".join(lines))


def question(request: dict[str, Any]) -> str:
    """Return the last text of a request's prompt."""
    match request.get("body"):
        case {"messages": asked} | {"prompt": asked} | {"input": asked}:
            return _last_text(asked)
        case {"query": asked} | {"queries": asked} | {"text_1": asked} | {"data_1": asked}:
            return _last_text(asked)
    return ""


def _last_text(asked: object) -> str:
    match asked:
        case str():
            return asked
        case {"content": [*parts]}:
            return " ".join(filter(None, map(_last_text, parts)))
        case {"file": {"filename": str(name)}} | {"filename": str(name)} if name:
            return f"[{name}]"
        case [*_, inner] | {"content": inner} | {"text": inner}:
            return _last_text(inner)
    return ""


def _shown(answer: Answer) -> str:
    if answer.error:
        return f"Failed: {answer.error}"
    return f"{answer.text} [cut at the output limit]" if answer.is_truncated else answer.text
