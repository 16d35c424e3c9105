"""What the contract's tests share, above all how to see that a fleet did no worse than plain Celery."""

import signal
import time
from collections import Counter
from contextlib import suppress
from statistics import quantiles

import pytest

from lab.process import until
from tests.support import status

AMQP = ("rabbitmq3", "rabbitmq4", "rabbitmq4-quorum")
WORK = 'record(n); time.sleep(cost); record(n, "end")'
# A task that takes a pool place until the test creates the file `go`
GATED = """
@app.task
def blocker(n):
    record(n, "blocker")
    while not os.path.exists("go"):
        time.sleep(0.05)
"""

# A killed worker loses a task that it has acknowledged and is about to start, and one that kombu has just popped.
LOST_IN_A_BREAK = 2
# The green and thread pools send acknowledgements when Celery's loop comes round, which can take two seconds.
UNACKNOWLEDGED_FOR = 3

MIN_UTILIZATION = 0.98
MAX_STALL_SECONDS = 0.4
MIN_START_COUNT = 20


def stop_all(fleet):
    """A warm shutdown of every worker at once."""
    for worker in (alive := [worker for worker in fleet.workers if worker.alive]):
        worker.popen.send_signal(signal.SIGTERM)
    for worker in alive:
        worker.popen.wait(60)


def await_rest(broker, count, may_lose, seconds=90):
    """Until all have started, or all but `may_lose` have and no other turns up."""
    fleet = broker.fleet
    fleet.wait(count - may_lose, seconds=seconds)
    until(lambda: status(fleet)["waiting"] == broker.depth() == 0, seconds, "the line and the queue to empty")
    with suppress(TimeoutError):
        fleet.wait(count, seconds=3)


def assert_no_worse_than_celery(fleet, count, breaks, may_lose):
    """`breaks` are the spans of time in which a worker was killed, or cut off from its broker."""
    lost = set(map(str, range(count))) - set(fleet.seen())
    assert len(lost) <= may_lose, f"{len(lost)} of {count} never started"
    latest, unexcused = {}, Counter()
    for at, _, _, n in fleet.records():
        if n in latest and not any(began - UNACKNOWLEDGED_FOR < latest[n] < ended for began, ended in breaks):
            unexcused[n] += 1
        latest[n] = at
    assert not unexcused, "these started again, though no break came soon after they had started"


def kill(worker):
    """Returns the break."""
    began = time.time()
    worker.kill()
    return began, time.time()


def assert_used(times, rate):
    """Asserts that the sorted start `times` of a backlog use at least MIN_UTILIZATION of `rate` per second.

    The whole run may lose MAX_STALL_SECONDS in total, because other tests share the cores. That allowance would hide
    a steady shortfall in a short run, so the rate between stalls is checked without it: CPU contention lengthens
    some intervals, whereas a steady shortfall lengthens all of them, including the lower quartile.
    """
    if len(times) < MIN_START_COUNT:
        raise ValueError(f"{len(times)} start times are too few to measure a rate; {MIN_START_COUNT} are required")
    # An interval over five starts has a fifth of the relative jitter of an interval between consecutive starts.
    steady_rate = 5 / quantiles(later - at for at, later in zip(times, times[5:], strict=False))[0]
    assert steady_rate >= MIN_UTILIZATION * rate, f"the steady rate is {steady_rate / rate:.1%} of {rate}/s"
    lost_seconds = times[-1] - times[0] - (len(times) - 1) / (MIN_UTILIZATION * rate)
    assert lost_seconds <= MAX_STALL_SECONDS, f"stalls lost {lost_seconds:.2f} s in {len(times)} starts at {rate}/s"


def on(*kinds, quick=None):
    """Runs a test on each of these kinds of broker. All but the `quick` one are for `make chaos` alone."""
    cases = [pytest.param(kind, marks=() if kind == quick else pytest.mark.chaos) for kind in kinds]
    return pytest.mark.parametrize("broker", cases, indirect=True)
