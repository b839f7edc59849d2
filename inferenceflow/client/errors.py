class ClientError(Exception):
    """A fatal error of a client command. The message names the cause and the fix."""
