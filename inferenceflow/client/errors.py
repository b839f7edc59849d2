class ClientError(Exception):
    """A fatal error of a client command, or of `map`. The message names the cause and the fix."""
