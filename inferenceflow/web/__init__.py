"""What a call passes on its way to a view: its limits, and the ASGI handler."""
