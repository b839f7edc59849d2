"""Makes the due deliveries on threads of its own, so that no receiver holds up a Celery process.

An endpoint gets one call at a time, so a dead one occupies one sender, whatever its backlog.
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

SENDERS = 128
_LOOK_SECONDS = 1


def start() -> threading.Thread:
    """The thread ends when nothing is due, or at once if another courier is at work."""
    thread = threading.Thread(target=_work, name="webhook-sender", daemon=True)
    thread.start()
    return thread


def _work() -> None:
    try:
        with try_task_lock("webhooks") as acquired:
            if acquired:
                _deliver_due()
    except Exception:
        logger.exception("the webhook courier stopped; its deliveries will be made again")
    finally:
        connection.close()


def _deliver_due() -> None:
    sending: dict[Future[Reply], Delivery] = {}
    with ThreadPoolExecutor(SENDERS, "sender") as senders:
        while True:
            busy = [delivery.endpoint_id for delivery in sending.values()]
            for delivery in outbox.claim(SENDERS - len(sending), busy_endpoints=busy):
                sending[senders.submit(_attempt, delivery)] = delivery
            if not sending:
                return
            for future in wait(sending, _LOOK_SECONDS, FIRST_COMPLETED).done:
                outbox.record(sending.pop(future), future.result())


def _attempt(delivery: Delivery) -> Reply:
    try:
        return send(delivery)
    except Exception:  # One endpoint's oddity must not stop the others' deliveries.
        logger.exception("%s could not be sent", delivery)
        return Reply(None, "The server failed to send it.")
