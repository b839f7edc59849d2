"""GPU workers and their leases."""

from inferenceflow.settings.environment import env

LEASE_SECONDS = env.float("LEASE_SECONDS", default=30)
LEASE_CEILING_SECONDS = env.float("LEASE_CEILING_SECONDS", default=2 * 3600)
WORKER_SILENT_SECONDS = env.float("WORKER_SILENT_SECONDS", default=10)
POOL_IDLE_SECONDS = env.float("POOL_IDLE_SECONDS", default=600)

ADAPTIVE_DISPATCH_ENABLED = env.bool("ADAPTIVE_DISPATCH_ENABLED", default=False)
TRACE_REQUESTS = env.bool("TRACE_REQUESTS", default=False)
TELEMETRY_RETENTION_DAYS = env.float("TELEMETRY_RETENTION_DAYS", default=14)
