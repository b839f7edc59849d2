"""Offers, rented instances, the watchdog and the guard. It knows nothing of jobs."""
