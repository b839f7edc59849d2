from typing import Any

from django.core.management.base import CommandParser
from django.forms import model_to_dict
from django.utils import timezone

from inferenceflow.management.base import OperatorCommand
from inferenceflow.output.formats import as_json
from scheduling.forecasting.planning import refresh_recommendations


class Command(OperatorCommand):
    help = "Say for each served model whether to add, keep or release workers. It rents nothing."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--json", action="store_true")

    def handle(self, **options: Any) -> None:
        recommendations = refresh_recommendations(timezone.now())
        if options["json"]:
            rows = [
                model_to_dict(each)
                | {"served_model": each.served_model.name, "made_at": each.made_at.isoformat()}
                for each in recommendations
            ]
            self.stdout.write(as_json(rows))
            return
        lines = [f"{each.served_model}: {each}" for each in recommendations]
        self.stdout.write("\n".join(lines) or "No model is served yet: run `register_model`.")
