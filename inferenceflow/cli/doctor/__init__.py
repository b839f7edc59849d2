"""`inferenceflow doctor`: checks in seconds whether this machine can serve a model."""
