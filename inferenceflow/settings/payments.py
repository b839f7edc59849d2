"""Card top-ups, and the interval of reconciliation."""

from django.core.exceptions import ImproperlyConfigured

from inferenceflow.settings.environment import env

STRIPE_ENABLED = env.bool("STRIPE_ENABLED", default=False)
STRIPE_SECRET_KEY = env.str("STRIPE_SECRET_KEY", default="").strip()
STRIPE_WEBHOOK_SECRET = env.str("STRIPE_WEBHOOK_SECRET", default="").strip()
STRIPE_API_URL = env.str("STRIPE_API_URL", default="https://api.stripe.com").rstrip("/")
if STRIPE_ENABLED and not (STRIPE_SECRET_KEY and STRIPE_WEBHOOK_SECRET):
    raise ImproperlyConfigured("STRIPE_ENABLED needs STRIPE_SECRET_KEY and STRIPE_WEBHOOK_SECRET")

RECONCILE_SECONDS = env.float("RECONCILE_SECONDS", default=600)
