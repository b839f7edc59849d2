"""Single requests: calls that wait, and background responses. Each is a line of a rolling job."""
