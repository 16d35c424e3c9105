"""The dispatcher does no I/O and reads no clock, which is what lets the model drive it."""

import pytest

from tests.test_layers import imports_of

IMPURE = {"celery", "kombu", "redis", "socket", "threading", "time", "datetime", "random"}


@pytest.mark.parametrize("name", ["job", "events", "dispatcher", "correspondence"])
def test_it_imports_no_io_and_no_clock(name):
    assert not {module.partition(".")[0] for module in imports_of(f"governor.fleet.{name}")} & IMPURE
