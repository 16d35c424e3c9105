"""What `check`, and a starting worker, make of servers that evict keys, hide that, or refuse commands."""

import pytest
from celery import Celery

from governor import ConfigurationError, FixedWindow, Governor, Policy
from governor.app.settings import store_of
from governor.store.server import Server, parking
from tests.proxy import Proxy

POLICY = Policy("api", FixedWindow("3/d"))


def create_app(url):
    return Celery(broker=url, set_as_current=False)


def get_faults(app):
    return [finding.text for finding in Governor(app).check() if finding.fault]


@pytest.mark.parametrize("command", ["time", "zmscore", "hincrbyfloat", "blpop", "getdel"])
def test_a_command_that_only_a_worker_would_run_is_checked(redis, command):
    redis.client.execute_command(f"ACL SETUSER worker on >secret ~* &* +@all -{command}")
    [fault] = get_faults(create_app(f"redis://worker:secret@127.0.0.1:{redis.port}/0"))
    assert "a worker's scripts fail on this server" in fault


def test_check_changes_no_key(redis):
    app = create_app(redis.url)
    governor = Governor(app, [POLICY])
    assert governor.try_acquire(POLICY)
    redis.client.delete(*redis.client.scan_iter("*:receipt:*"))  # it would expire during the test

    def dump_keys():
        return {key: redis.client.dump(key) for key in redis.client.scan_iter()}

    before = dump_keys()
    assert get_faults(app) == []
    assert dump_keys() == before


@pytest.mark.parametrize(
    ("reported", "is_fault", "parks", "evicted_keys"),
    [
        ("noeviction", False, True, False),
        ("volatile-lru", False, True, "volatile"),
        ("allkeys-lru", True, False, "all"),
        ("optimistic-volatile", True, False, "all"),
        (None, False, False, "all"),
    ],
)
def test_only_a_known_policy_counts_as_safe(redis, stack, reported, is_fault, parks, evicted_keys):
    def answer(command, forward):
        if command[0] == b"CONFIG":
            return b"-ERR unknown command\r\n"
        if command[0] != b"INFO":
            return forward()
        info = "redis_version:7.2.0\r\naof_enabled:1\r\n" + (f"maxmemory_policy:{reported}\r\n" if reported else "")
        return f"${len(info)}\r\n{info}\r\n".encode()

    app = create_app(stack.enter_context(Proxy(redis.port, answer)).url)
    server = Server.of(store_of(app))
    assert (parking(None, True, server), server.evicted_keys) == (parks, evicted_keys)
    findings = [finding for finding in Governor(app).check() if "maxmemory-policy" in finding.text]
    assert [finding.fault for finding in findings] == ([is_fault] if evicted_keys else [])
    if is_fault:
        assert "would silently restart" in server.fault([POLICY])
        with pytest.raises(ConfigurationError, match="could be evicted"):
            parking(True, True, server)


def test_the_policy_is_read_from_the_configuration_if_info_is_refused(new_redis):
    server = new_redis("--maxmemory-policy", "volatile-ttl", config='save ""\nrename-command INFO ""\n')
    assert Server.of(store_of(create_app(server.url))).eviction == "volatile-ttl"
