"""From a submitted file to an admitted job: reading, validation, admission, quotes and retries."""
