class DrillError(Exception):
    """The stack did not recover in time, or a fault could not be injected as intended."""
