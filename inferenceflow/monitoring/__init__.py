"""Monitoring: service statistics, Prometheus metrics, health checks and log formats."""
