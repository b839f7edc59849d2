"""The server engine, which forwards to an OpenAI-compatible server that someone else runs."""
