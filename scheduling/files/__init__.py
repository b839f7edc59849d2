"""Storage and retention of tenants' input and result files."""
