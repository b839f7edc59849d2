from datetime import timedelta
from typing import Any

from django.core.management.base import CommandError, CommandParser

from billing.money import format_usd, parse_usd
from billing.pricing import Price
from billing.rates import tiers_of
from inferenceflow.management.base import OperatorCommand
from scheduling.catalog.adapters import adapter_warnings
from scheduling.catalog.chats import describe_chats
from scheduling.catalog.served_models import endpoints_of, register_model
from scheduling.models import Job, ServedModel
from scheduling.policy.durations import format_duration, parse_duration


class Command(OperatorCommand):
    help = (
        "Offer a model or a LoRA adapter at pinned revisions, or point an offered name at new ones."
    )

    def add_arguments(self, parser: CommandParser) -> None:
        add = parser.add_argument
        add("source", help="a Hugging Face name (set HF_TOKEN for a gated one) or a local folder")
        add("--name", help="what customers write as `model`")
        add("--base", metavar="NAME", help="for a LoRA adapter, if it does not name a served model")
        add("--revision", help="a branch, tag or commit; it is pinned to its commit")
        add("--tokenizer-revision", help="if it differs from the model's")
        add("--context-length", type=int, metavar="TOKENS")
        add("--default-output-limit", type=int, metavar="TOKENS")
        add(
            "--thinking",
            choices=("on", "off"),
            help="for requests that do not say, if the model can switch; off for a new name",
        )
        add(
            "--rate",
            action="extend",
            nargs="+",
            metavar="WINDOW=INPUT,OUTPUT",
            help="USD for a million tokens, such as 1h=0.10,0.40; replaces all the model's tiers",
        )

    def handle(self, *, source: str, **options: Any) -> None:
        model = register_model(
            source,
            name=options["name"],
            base=options["base"],
            revision=options["revision"],
            tokenizer_revision=options["tokenizer_revision"],
            context_length=options["context_length"],
            default_output_limit=options["default_output_limit"],
            tiers=_parse_tiers(options["rate"] or []) or None,
            thinking=options["thinking"] == "on" if options["thinking"] else None,
        )
        self._describe(model)
        self._warn_of_jobs_on_old_revisions(model)
        self.warn(*adapter_warnings(model))

    def _describe(self, model: ServedModel) -> None:
        revision = model.current_revision
        gives = f"a default output limit of {model.default_output_limit:,}"
        if revision.embedding_size:
            gives = f"vectors of {revision.embedding_size:,} dimensions"
        elif revision.scores_pairs:
            gives = "a score for each pair of texts"
        adapter = model.current_adapter
        weights = f"the adapter {adapter} on {model.base}" if adapter else revision
        self.stdout.write(
            f"{model} is {weights}, with a context of {revision.context_length:,} tokens and "
            f"{gives}."
        )
        if chats := describe_chats(revision, model):
            self.stdout.write(f"Chats: {chats}.")
        self.stdout.write(f"It serves {', '.join(endpoints_of(revision))}. For a million tokens:")
        for rate in tiers_of(model.name):
            output = f", {format_usd(rate.output_rate)} output" if revision.writes_text else ""
            self.stdout.write(
                f"{format_duration(rate.window):>6}  {format_usd(rate.input_rate)} input{output}"
            )

    def _warn_of_jobs_on_old_revisions(self, model: ServedModel) -> None:
        left = Job.objects.filter(
            status__in=[Job.Status.VALIDATING, Job.Status.IN_PROGRESS],
            revision__served_model=model,
            revision__is_current=False,
        ).count()
        if left:
            self.warn(
                f"{left} unfinished job(s) keep an earlier revision of {model}. Leave a "
                "worker running on it until they end, or cancel them."
            )


def _parse_tiers(texts: list[str]) -> dict[timedelta, Price]:
    tiers = dict(map(_parse_tier, texts))
    if len(tiers) < len(texts):
        raise CommandError("Two rates have the same window: give each tier once.")
    if timedelta(0) in tiers:
        raise CommandError("A rate's window is at least 1s.")
    return tiers


def _parse_tier(text: str) -> tuple[timedelta, Price]:
    window, _, prices = text.partition("=")
    if prices.count(",") != 1:
        raise CommandError(
            f"{text!r} is not a rate: write WINDOW=INPUT,OUTPUT in USD for a million tokens, "
            "such as 1h=0.10,0.40."
        )
    return parse_duration(window), Price(*map(parse_usd, prices.split(",")))
