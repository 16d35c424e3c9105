"""The estimate of Redis's clock, which one thread updates while others read it."""

import sys
import time

import pytest

from governor.model.rates import SECOND
from governor.store.clock import MEMORY, Clock


@pytest.mark.parametrize(("idle_seconds", "step_seconds"), [(1.5 * MEMORY, 0), (3 * MEMORY, 0), (1, 60), (1, -60)])
def test_the_offset_is_valid_at_every_line_of_an_update(idle_seconds, step_seconds):
    clock, began, offsets = Clock(), time.monotonic(), []
    clock.note(1000 * SECOND, began, began + 0.001)
    before = clock.offset

    def trace_line(*_):
        offsets.append(clock.offset)
        return trace_line

    sent, previous_trace = began + idle_seconds, sys.gettrace()
    sys.settrace(trace_line)
    try:
        clock.note(round((1000 + idle_seconds + step_seconds) * SECOND), sent, sent + 0.001)
    finally:
        sys.settrace(previous_trace)
    assert set(offsets) <= {before, clock.offset}
    assert clock.offset.most == pytest.approx(1000 + step_seconds - began, abs=1e-5)
