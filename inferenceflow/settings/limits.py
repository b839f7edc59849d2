"""What a customer may send."""

from inferenceflow.settings.environment import env

MAX_FILE_BYTES = env.int("MAX_FILE_BYTES", default=2**30)
MAX_FILE_LINES = env.int("MAX_FILE_LINES", default=1_000_000)
MAX_LINE_BYTES = env.int("MAX_LINE_BYTES", default=8 * 2**20)
MAX_CHOICES = env.int("MAX_CHOICES", default=128)
MAX_JSON_DEPTH = env.int("MAX_JSON_DEPTH", default=64)
MAX_SCHEMA_BYTES = env.int("MAX_SCHEMA_BYTES", default=256 * 2**10)
