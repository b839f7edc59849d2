"""Limits on what a customer may send and store."""

from inferenceflow.settings.environment import env

MAX_FILE_BYTES = env.int("MAX_FILE_BYTES", default=2**30)
MAX_FILE_LINES = env.int("MAX_FILE_LINES", default=1_000_000)
MAX_LINE_BYTES = env.int("MAX_LINE_BYTES", default=8 * 2**20)
MAX_CHOICES = env.int("MAX_CHOICES", default=128)
MAX_JSON_DEPTH = env.int("MAX_JSON_DEPTH", default=64)
MAX_SCHEMA_BYTES = env.int("MAX_SCHEMA_BYTES", default=256 * 2**10)

# For images and PDFs.
MAX_IMAGE_BYTES = env.int("MAX_IMAGE_BYTES", default=50 * 2**20)
MAX_IMAGE_PIXELS = env.int("MAX_IMAGE_PIXELS", default=2**26)
MAX_IMAGE_SECONDS = env.float("MAX_IMAGE_SECONDS", default=5)
MAX_REQUEST_IMAGES = env.int("MAX_REQUEST_IMAGES", default=100)

# For each tenant.
MAX_ACTIVE_JOBS = env.int("MAX_ACTIVE_JOBS", default=1000)
MAX_BACKGROUND_RESPONSES = env.int("MAX_BACKGROUND_RESPONSES", default=1_000_000)
MAX_STORED_BYTES = env.int("MAX_STORED_BYTES", default=100 * 2**30)
MAX_REQUESTS_PER_MINUTE = env.int("MAX_REQUESTS_PER_MINUTE", default=60_000)
MAX_OPEN_CALLS = env.int("MAX_OPEN_CALLS", default=1000)  # In each web process.
MAX_WEBHOOK_ENDPOINTS = env.int("MAX_WEBHOOK_ENDPOINTS", default=16)

# For each address.
MAX_KEYLESS_REQUESTS_PER_MINUTE = env.int("MAX_KEYLESS_REQUESTS_PER_MINUTE", default=300)

# For calls that wait: how long they may get no room, and how long an answer may stay unsent.
CALL_QUEUE_SECONDS = env.float("CALL_QUEUE_SECONDS", default=15)
UNSENT_ANSWER_SECONDS = env.float("UNSENT_ANSWER_SECONDS", default=30)

UPLOAD_LIFETIME_SECONDS = env.float("UPLOAD_LIFETIME_SECONDS", default=3600)
RETENTION_DAYS = env.float("RETENTION_DAYS", default=30)
