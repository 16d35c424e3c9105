"""The servers that the other tests depend on."""

import os
import sys
import time

import pytest
from redis import Redis as Client

from lab.process import Server, free_port
from lab.servers import Relay


def test_a_server_that_never_listens_is_not_left_running(tmp_path):
    class Deaf(Server):
        port, patience = free_port(), 0.1

    server = Deaf.__new__(Deaf)
    with pytest.raises(TimeoutError):
        server.__init__([sys.executable, "-c", "import time; time.sleep(60)"], tmp_path / "log")
    assert not server.alive


def test_the_relay_delays_and_garbles_nothing(shared_redis, tmp_path):
    with Relay(tmp_path, shared_redis.port, 0.1) as relay, Client("127.0.0.1", relay.port, protocol=2) as client:
        client.ping()
        text, began = os.urandom(2**21), time.monotonic()
        assert client.echo(text) == text
        assert time.monotonic() - began >= 0.1
