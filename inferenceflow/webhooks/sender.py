"""Sends due deliveries from a thread pool, so that no receiver blocks a Celery process.

An endpoint gets one call at a time, so a dead one occupies one thread, whatever its backlog.
"""

import logging
import threading
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from django.db import connection

from inferenceflow.webhooks import outbox
from inferenceflow.webhooks.models import Delivery
from inferenceflow.webhooks.transport import Reply, send
from scheduling.locks import try_task_lock

logger = logging.getLogger(__name__)

MAX_THREADS = 128
_POLL_SECONDS = 1


def start() -> threading.Thread:
    """Start the sender thread. It ends when nothing is due, or at once if another is running."""
    thread = threading.Thread(target=_work, name="webhook-sender", daemon=True)
    thread.start()
    return thread


def _work() -> None:
    try:
        with try_task_lock("webhooks") as acquired:
            if acquired:
                _deliver_due()
    except Exception:
        logger.exception("the webhook sender stopped; its deliveries will be made again")
    finally:
        connection.close()


def _deliver_due() -> None:
    in_flight: dict[Future[Reply], Delivery] = {}
    with ThreadPoolExecutor(MAX_THREADS, "sender") as pool:
        while True:
            busy = [delivery.endpoint_id for delivery in in_flight.values()]
            for delivery in outbox.claim(MAX_THREADS - len(in_flight), busy_endpoints=busy):
                in_flight[pool.submit(_attempt, delivery)] = delivery
            if not in_flight:
                return
            for future in wait(in_flight, _POLL_SECONDS, FIRST_COMPLETED).done:
                outbox.record(in_flight.pop(future), future.result())


def _attempt(delivery: Delivery) -> Reply:
    try:
        return send(delivery)
    except Exception:  # One endpoint's failure must not stop the others' deliveries.
        logger.exception("%s could not be sent", delivery)
        return Reply(None, "The server failed to send it.")
