"""What `run` prints when a batch has ended."""

import json
import textwrap
from typing import Any

from openai.types import Batch

from billing.money import format_usd
from inferenceflow.client.batches import Totals, extension
from inferenceflow.terminal import printable

_PROMPT_WIDTH = 200


def exchange(request: dict[str, Any], outcome: dict[str, Any]) -> str:
    """One line's question, and its answer or the reason that it has none."""
    question = textwrap.shorten(_question(request), _PROMPT_WIDTH, placeholder=" ...")
    answer = textwrap.indent(_answer(outcome).strip(), "    ")
    return printable(f"[{outcome.get('custom_id') or 'no id'}] {question}\n{answer}\n")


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


def refusal(batch: Batch) -> str:
    errors = (batch.errors.data if batch.errors else None) or []
    lines = [f"{batch.id} failed, and cost nothing:"]
    for error in errors:
        place = f"line {error.line}: " if error.line else ""
        lines.append(f"  {place}{error.message} ({error.code})")
    if offer := extension(batch).get("counter_offer"):
        lines.append(f"To take the offer, run it again with --window {offer}")
    return printable("\n".join(lines))


def _question(request: dict[str, Any]) -> str:
    match request.get("body"):
        case {"messages": [*_, {"content": str(text)}]} | {"prompt": str(text)}:
            return text
        case {"messages": [*_, {"content": [{"text": str(text)}, *_]}]}:
            return text
    return ""


def _answer(outcome: dict[str, Any]) -> str:
    body = (outcome.get("response") or {}).get("body") or {}
    if error := outcome.get("error") or body.get("error"):
        return f"Failed: {error.get('message')}"
    return "\n--\n".join(map(_choice, body.get("choices", [])))


def _choice(choice: dict[str, Any]) -> str:
    message = choice.get("message") or {}
    calls = [json.dumps(call.get("function")) for call in message.get("tool_calls") or []]
    text = "\n".join(filter(None, [choice.get("text"), message.get("content"), *calls]))
    return f"{text} [cut at the output limit]" if choice.get("finish_reason") == "length" else text
