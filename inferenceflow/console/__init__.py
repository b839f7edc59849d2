"""The customer's console, at `/`. It calls the same services as the API, as one tenant."""
