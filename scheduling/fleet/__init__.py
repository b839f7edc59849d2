"""GPU workers and their hosts: the Redis broker, registration, slots, telemetry and draining."""
