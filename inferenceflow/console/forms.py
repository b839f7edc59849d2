"""The forms of a new batch: what to ask of each row, and on which terms."""

import json
import re
from typing import Any

from django import forms

from billing.errors import DomainError
from billing.money import parse_usd
from inferenceflow.tables.errors import TableError
from inferenceflow.tables.task import Task
from scheduling.catalog.served_models import endpoints_of, offered_models
from scheduling.intake.submission import parse_window
from scheduling.models import Job


class Text(forms.CharField):
    """Optional text, with the line ends that were typed and not the browser's CRLF."""

    def __init__(self) -> None:
        super().__init__(required=False)

    def to_python(self, value: Any) -> str:
        return (super().to_python(value) or "").replace("\r\n", "\n")


class PromptForm(forms.Form):
    """Once valid, it has a `task`."""

    model = Text()
    prompt = Text()
    answer = Text()  # "choices", "schema", or anything else for free text.
    choices = Text()
    schema = Text()
    embed = Text()
    column = Text()
    system = Text()
    max_tokens = forms.IntegerField(required=False, min_value=1, label="Output limit")
    temperature = forms.FloatField(required=False, min_value=0, max_value=2, label="Temperature")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        revisions = {model.name: model.current_revision for model in offered_models()}
        endpoints = {name: endpoints_of(revision) for name, revision in revisions.items()}
        self.vision_models = [name for name, revision in revisions.items() if revision.vision]
        self.chat_models = [name for name in endpoints if Job.Endpoint.CHAT in endpoints[name]]
        self.embedders = [name for name in endpoints if Job.Endpoint.EMBEDDINGS in endpoints[name]]

    def clean(self) -> None:
        if self.errors:
            return
        try:
            self.task = self._task(self.cleaned_data)
        except TableError as error:
            raise forms.ValidationError(str(error)) from None

    def _task(self, given: dict[str, Any]) -> Task:
        column = [given["column"]] if given["column"] else []
        if given["model"] in self.embedders:
            return Task(embed=given["embed"], new_columns=column)
        if given["model"] not in self.chat_models:
            raise TableError("Choose one of the served models.")
        choices = [each.strip() for each in re.split("[,\n]", given["choices"]) if each.strip()]
        has_schema = given["answer"] == "schema"
        return Task(
            prompt=given["prompt"],
            system=given["system"] or None,
            choices=choices if given["answer"] == "choices" else None,
            schema=_schema(given["schema"]) if has_schema else None,
            new_columns=[] if has_schema else column,
            parameters={
                name: given[name]
                for name in ("max_tokens", "temperature")
                if given[name] is not None
            },
        )


def _schema(text: str) -> Any:
    try:
        return json.loads(text) or {}
    except (ValueError, RecursionError) as error:
        raise TableError(f"The schema is not valid JSON: {error}.") from None


class TermsForm(forms.Form):
    """Once valid, it has `terms`, keyed by the fields of `Submission`."""

    tier = Text()  # Empty for the deadline in `window`.
    window = Text()
    strict = forms.BooleanField(required=False)
    max_cost = Text()

    def clean(self) -> None:
        if self.errors:
            return
        given = self.cleaned_data
        window, cap = given["tier"] or given["window"], given["max_cost"]
        try:
            parse_window(window)
            self.terms: dict[str, Any] = {
                "completion_window": window,
                "strict": given["strict"],
                "max_cost_micro_usd": parse_usd(cap) if cap else None,
            }
        except DomainError as error:
            raise forms.ValidationError(str(error)) from None
