"""Card top-ups, through Stripe Checkout."""
