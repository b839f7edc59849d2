class ClientError(Exception):
    """A client command cannot go on. The message names the cause and the mend."""
