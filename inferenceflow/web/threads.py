"""The threads that run synchronous code under ASGI. Each keeps one database connection."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ParamSpec, TypeVar

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.db import close_old_connections

P = ParamSpec("P")
T = TypeVar("T")


class ThreadPool(ThreadPoolExecutor):
    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        def call() -> T:
            close_old_connections()  # As Django does before each request.
            return fn(*args, **kwargs)

        return super().submit(call)

    async def run(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await sync_to_async(fn, thread_sensitive=False, executor=self)(*args, **kwargs)

    async def serve_current_task(self) -> None:
        """Send this task's `sync_to_async` calls here, and those of the tasks that it starts.

        Django would give each request a thread and a connection, for as long as it is open. Here
        two calls may get different threads, so a transaction or a lock must stay within one call.
        """
        # The context ends with the task. Leaving it sooner would fail tasks that outlive a request.
        await ThreadSensitiveContext(executor=self).__aenter__()  # type: ignore[no-untyped-call]


VIEW_THREADS = ThreadPool(8, "view")
# For views that copy a whole file, which takes long enough to hold up other calls.
FILE_THREADS = ThreadPool(4, "file")
