"""GPU providers: offers, rented instances, the watchdog and the guard. Independent of jobs."""
