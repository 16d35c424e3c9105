"""Our timers, on kombu's own hub."""

import time
from types import SimpleNamespace

from kombu.asynchronous import Hub

from governor.fleet.loop import Loop


def test_timers_that_overtake_each_other_leave_the_hub_with_few():
    hub, fired = Hub(), []
    loop = Loop(SimpleNamespace(hub=hub, timer=hub.timer))
    loop.attach()
    loop.at(time.monotonic() + 3600, fired.append, "far")
    for n in range(30):
        now = time.monotonic()
        loop.at(now + 0.002, fired.append, 2 * n + 1)
        loop.at(now + 0.001, fired.append, 2 * n)
        time.sleep(0.003)
        hub.fire_timers()
    assert fired == list(range(60))
    assert len(hub.timer) == 1
    hub.close()
