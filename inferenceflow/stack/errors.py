class StackError(Exception):
    """The local stack cannot go on. The message is one sentence, with the cause and the mend."""


class AlreadyRunningError(StackError):
    pass
