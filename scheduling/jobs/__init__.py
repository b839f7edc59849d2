"""A job's life after admission: status changes, cancelling, finishing, usage and reconciliation."""
