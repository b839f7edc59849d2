"""A discrete-event simulator that runs the real scheduling policies on a request trace."""
