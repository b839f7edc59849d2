"""OpenAI's Files, Batches and Models routes, and our additions. Views parse, call and render."""
