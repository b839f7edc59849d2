"""`inferenceflow doctor`: whether this machine can serve a model, found out in seconds."""
