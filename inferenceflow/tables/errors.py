class TableError(Exception):
    """A table or a task that cannot be used. The message names the cause.

    `hint` names the command-line option that fixes it, which other callers have no use for.
    """

    def __init__(self, message: str, *, hint: str = "") -> None:
        super().__init__(message)
        self.hint = hint
