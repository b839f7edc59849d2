"""GPU workers and their leases."""

from inferenceflow.settings.environment import env

LEASE_SECONDS = env.float("LEASE_SECONDS", default=30)
LEASE_CEILING_SECONDS = env.float("LEASE_CEILING_SECONDS", default=2 * 3600)
WORKER_SILENT_SECONDS = env.float("WORKER_SILENT_SECONDS", default=10)
