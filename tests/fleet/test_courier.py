"""The courier, on a Redis broker that is slow or refuses some commands."""

import threading
import time

import pytest
from celery import Celery

from governor.app.brokers import create_adapter
from governor.app.brokers.base import MessageHandle
from governor.fleet.courier import STINT, Courier, Errand
from governor.fleet.events import Confirmed, Disposal
from governor.fleet.health import Health
from lab.process import until
from tests.proxy import Proxy

KEEP = Errand(Disposal.KEEP, "celery", MessageHandle("kept"), "job")


@pytest.fixture
def start_courier(redis, stack):
    def start(handle_command, errands):
        app = Celery(broker=stack.enter_context(Proxy(redis.port, handle_command)).url, set_as_current=False)
        app.conf.broker_transport_options = {"visibility_timeout": STINT}  # so that an extension is due at once
        broker = create_adapter(app)
        stack.callback(broker.close)
        events, stopped = [], threading.Event()
        courier = Courier(broker, Health(), events.append)
        courier.send(errands)
        thread = threading.Thread(target=courier.serve, args=(stopped,), daemon=True)
        thread.start()
        stack.callback(lambda: (stopped.set(), courier.send([]), thread.join()))
        return courier, events

    return start


def test_a_run_of_acknowledgements_does_not_let_a_kept_message_lapse(start_courier):
    seen = []

    def delay_acknowledgements(command, forward):
        seen.append(command[0])
        time.sleep(STINT * (command[0] == b"ZREM"))
        return forward()

    # Each has its own queue, so that they cannot share a call.
    acknowledgements = [Errand(Disposal.ACKNOWLEDGE, f"q{n}", MessageHandle(f"tag{n}"), f"job{n}") for n in range(10)]
    courier, _ = start_courier(delay_acknowledgements, [KEEP, *acknowledgements])
    until(lambda: courier.is_idle and b"ZADD" in seen)
    assert seen.count(b"ZREM") == 10
    assert seen[: seen.index(b"ZADD")].count(b"ZREM") <= 1


def test_an_operation_that_always_fails_blocks_neither_other_queues_nor_extensions(start_courier):
    seen = []

    def refuse_one_tag(command, forward):
        seen.append(command)
        return b"-NOPERM refused\r\n" if b"refused" in command else forward()

    failing = Errand(Disposal.RELEASE, "celery", MessageHandle("refused"), "first")
    other = Errand(Disposal.ACKNOWLEDGE, "other", MessageHandle("tag"), "second", confirm="entry")
    courier, events = start_courier(refuse_one_tag, [failing, KEEP, other])
    until(lambda: events == [Confirmed(["entry"])], what="the other queue's acknowledgement")
    until(lambda: any(command[0] == b"ZADD" and b"kept" in command for command in seen), what="an extension")
    until(lambda: sum(b"refused" in command for command in seen) >= 2, what="a retry")
    assert not courier.is_idle
