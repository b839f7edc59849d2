"""GPU providers, and the limits on renting from them."""

from django.core.exceptions import ImproperlyConfigured

from billing.errors import DomainError
from billing.money import parse_usd
from inferenceflow.settings.environment import env


def _micro_usd(name: str, *, default: str) -> int:
    try:
        return parse_usd(env.str(name, default=default))
    except DomainError as error:
        raise ImproperlyConfigured(f"{name}: {str(error).rstrip('.')}") from None


# A provider with no key is never contacted.
RUNPOD_API_KEY = env.str("RUNPOD_API_KEY", default="")
RUNPOD_API_URL = env.str("RUNPOD_API_URL", default="https://api.runpod.io/v2")
VAST_API_KEY = env.str("VAST_API_KEY", default="")
VAST_API_URL = env.str("VAST_API_URL", default="https://console.vast.ai")
LAMBDA_API_KEY = env.str("LAMBDA_API_KEY", default="")
LAMBDA_API_URL = env.str("LAMBDA_API_URL", default="https://cloud.lambda.ai/api/v1")
PROVIDER_TIMEOUT_SECONDS = env.float("PROVIDER_TIMEOUT_SECONDS", default=20)

PROVISIONING_ENABLED = env.bool("PROVISIONING_ENABLED", default=False)
REVIEWED_GPU_EXPERIMENT_ENABLED = env.bool("REVIEWED_GPU_EXPERIMENT_ENABLED", default=False)

MAX_RENTED_GPUS = env.int("MAX_RENTED_GPUS", default=1)
MAX_RENTAL_HOURS = env.float("MAX_RENTAL_HOURS", default=4)
MAX_RENTAL_SPEND_MICRO_USD = _micro_usd("MAX_RENTAL_SPEND_USD", default="10")

AUTOSCALE_ENABLED = env.bool("AUTOSCALE_ENABLED", default=False)
AUTOSCALE_DAILY_BUDGET_MICRO_USD = _micro_usd("AUTOSCALE_DAILY_BUDGET_USD", default="20")

# Pulling the image and the weights can take ten minutes.
RENTAL_START_SECONDS = env.float("RENTAL_START_SECONDS", default=20 * 60)
RENTAL_IDLE_SECONDS = env.float("RENTAL_IDLE_SECONDS", default=15 * 60)
