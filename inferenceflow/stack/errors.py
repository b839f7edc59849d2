class StackError(Exception):
    """A fatal error of the local stack. The message is one sentence: the cause and the fix."""


class AlreadyRunningError(StackError):
    pass
