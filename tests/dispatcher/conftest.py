import pytest

from lab.servers import Redis


@pytest.fixture(scope="package")
def own_redis(tmp_path_factory):
    """It is flushed and starved. With ballast, a tenth of its memory is ample room for the line."""
    with Redis(tmp_path_factory.mktemp("model")) as server:
        server.client.eval("redis.call('SELECT', 1) redis.call('SETRANGE', 'ballast', 2 ^ 24, 'x')", 0)
        yield server
