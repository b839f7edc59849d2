"""The admin's dashboard: health, backlog and margin. It reads no request or outcome rows."""
