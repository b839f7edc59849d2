"""The control worker's Celery queues for jobs, each with its own processes or threads.

A small file never waits behind a large one. Result files, which a deadline may depend on, never
wait behind a validation. Neither delays the periodic tasks on the default queue.
"""

import enum


class Queue(enum.StrEnum):
    SMALL_INPUTS = "small-inputs"
    LARGE_INPUTS = "large-inputs"
    SMALL_RESULTS = "small-results"
    LARGE_RESULTS = "large-results"

    @classmethod
    def of(cls, *, results: bool, large: bool) -> "Queue":
        return cls(f"{'large' if large else 'small'}-{'results' if results else 'inputs'}")

    @property
    def is_large(self) -> bool:
        return self in (Queue.LARGE_INPUTS, Queue.LARGE_RESULTS)

    @property
    def writes_results(self) -> bool:
        return self in (Queue.SMALL_RESULTS, Queue.LARGE_RESULTS)

    @property
    def celery_name(self) -> str:
        return f"inferenceflow:control:{self}"
