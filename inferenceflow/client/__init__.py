"""The customer's commands. They reach the service only through the OpenAI SDK."""
