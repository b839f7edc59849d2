"""One HTTP client for each provider. None needs Django."""
