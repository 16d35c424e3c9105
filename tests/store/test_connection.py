"""`Link`, against real servers: what each failure is called, and who may share a connection."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from governor import Outage, StoreError
from governor.store.connection import AT_ONCE, Address, Link, NoReply
from lab.process import free_port, until
from tests.proxy import Proxy


def link_to(port, **options):
    return Link(Address(nodes=(("127.0.0.1", port),), options=options))


def raised_by(call, *command, **how):
    with pytest.raises(StoreError) as caught:
        call(*command, **how)
    return type(caught.value)


@pytest.fixture
def scripted(redis, stack):
    """A link whose writes meet these fates in turn: None to run and lose the reply, or an error in place of running."""

    def make(*fates):
        fates = list(fates)

        def answer(command, forward):
            if command[0] not in (b"INCR", b"EVAL", b"EVALSHA") or not fates:
                return forward()
            if fate := fates.pop(0):
                return f"-{fate}\r\n".encode()
            forward()

        return link_to(stack.enter_context(Proxy(redis.port, answer)).port)

    return make


def test_a_command_that_surely_never_ran_is_a_plain_outage(redis):
    assert raised_by(link_to(free_port()).call, "INCR", "n") is Outage
    link = link_to(redis.port)
    redis.client.config_set("maxmemory", 1)
    assert raised_by(link.call, "INCR", "n") is Outage
    redis.client.config_set("maxmemory", 0)
    redis.client.replicaof("127.0.0.1", redis.port)
    assert raised_by(link.call, "INCR", "n") is Outage
    assert link.call("GET", "n") is None
    redis.kill()
    time.sleep(0.1)
    assert raised_by(link.call, "INCR", "n", repeat=False) is Outage


@pytest.mark.parametrize("reply", ["LOADING the dataset", "BUSY with a script", "CLUSTERDOWN", "TRYAGAIN later"])
def test_a_refusal_is_in_doubt_only_after_a_lost_reply(scripted, reply):
    assert raised_by(scripted(reply, reply).call, "INCR", "n") is Outage
    assert raised_by(scripted(None, reply).call, "INCR", "n") is NoReply


def test_a_lost_reply_is_repeated_once_and_only_if_asked(scripted, redis):
    assert raised_by(scripted(None).call, "INCR", "a", repeat=False) is NoReply
    assert scripted(None).call("INCR", "b") == 2
    assert raised_by(scripted(None, None).call, "INCR", "c") is NoReply
    assert redis.client.mget("a", "b", "c") == [b"1", b"2", b"2"]


def test_doubt_outlasts_the_loading_of_a_script(scripted):
    script, full = ("0" * 40, "return 7", 0), "OOM command not allowed"
    assert scripted().evaluate(*script) == 7
    assert raised_by(scripted("NOSCRIPT none", full).evaluate, *script) is Outage
    assert raised_by(scripted(None, "NOSCRIPT none", full).evaluate, *script) is NoReply


def test_a_frozen_server_may_yet_run_the_command_and_is_left_to_rest(redis):
    link = link_to(redis.port)
    link.call("PING")
    redis.signal_all(signal.SIGSTOP)
    assert raised_by(link.call, "INCR", "n", repeat=False) is NoReply
    with pytest.raises(Outage, match="does not answer"):
        link.call("INCR", "n")
    redis.signal_all(signal.SIGCONT)
    until(lambda: redis.client.get("n") == b"1")
    time.sleep(0.6)
    assert link.call("ECHO", "mine") == b"mine"


def test_a_connection_that_the_server_closed_while_idle_costs_no_call(redis):
    link = link_to(redis.port)
    link.call("PING")
    redis.client.client_kill_filter(_type="normal", skipme=True)
    time.sleep(0.1)
    assert link.call("INCR", "n", repeat=False) == 1


def test_blocking_and_the_users_timeout_lengthen_the_wait(redis):
    link, patient = link_to(redis.port), link_to(redis.port, socket_timeout=30)
    with ThreadPoolExecutor() as threads:
        blocked = threads.submit(link.call, "BLPOP", "none", 1.5, blocks=1.5, repeat=False)
        rung = threads.submit(link.call, "BLPOP", "bell", 600, blocks=600, repeat=False)
        waited = threads.submit(patient.call, "BLPOP", "none", 1.5, repeat=False)
        redis.client.rpush("bell", "ring")
        assert [call.result() for call in (blocked, rung, waited)] == [None, [b"bell", b"ring"], None]
    assert raised_by(link.call, "BLPOP", "none", 5, repeat=False) is NoReply


def test_the_health_check_pings_an_idle_connection(redis):
    link = link_to(redis.port, health_check_interval=0.05)
    link.call("INCR", "n")
    redis.client.config_resetstat()
    time.sleep(0.1)
    link.call("INCR", "n")
    assert redis.client.info("commandstats")["cmdstat_ping"]["calls"] == 1


def test_a_forked_child_has_connections_of_its_own(redis):
    link = link_to(redis.port)
    parents = link.call("CLIENT", "ID")
    if not (child := os.fork()):
        try:
            os._exit(link.call("CLIENT", "ID") == parents)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert link.call("CLIENT", "ID") == parents


CROWD = """
{patch}
import sys, threading
from governor.store.connection import Address, Link

link, right = Link(Address(nodes=(("127.0.0.1", int(sys.argv[1])),), options={{"socket_timeout": 30}})), []
def run(n):
    right.extend(link.call("ECHO", n) == b"%d" % n for _ in range(5))
crowd = [threading.Thread(target=run, args=(n,)) for n in range(1000)]
link.call("CLIENT", "PAUSE", 500)  # so that they pile up
[one.start() for one in crowd], [one.join() for one in crowd]
print(sum(right))
"""
PATCHES = {
    "threads": "",
    "gevent": "from gevent import monkey; monkey.patch_all()",
    "eventlet": "import eventlet; eventlet.monkey_patch()",
}


@pytest.mark.parametrize("kind", PATCHES)
def test_a_thousand_callers_share_a_few_connections(redis, kind):
    command = [sys.executable, "-c", CROWD.format(patch=PATCHES[kind]), str(redis.port)]
    before = redis.client.info()["total_connections_received"]
    assert subprocess.check_output(command, timeout=100).strip() == b"5000"
    assert 1 < redis.client.info()["total_connections_received"] - before <= AT_ONCE


def test_a_health_check_never_falls_within_a_greeting(redis):
    options = {"health_check_interval": 1e-9, "db": 2}
    link = Link(Address(nodes=(("127.0.0.1", redis.port),), options=options))
    for word in (b"one", b"two", b"three"):
        assert link.call("ECHO", word) == word
        redis.client.client_kill_filter(_type="normal", skipme=True)
    assert redis.client.info("commandstats")["cmdstat_ping"]["calls"] >= 3
