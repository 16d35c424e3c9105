"""The ways in which people run and address Redis."""

import subprocess
import time

import pytest
from celery import Celery
from redis import Redis as Client

from governor import ConfigurationError, FixedWindow, Governor, Outage, Policy, StoreError
from lab.process import free_port, until
from tests.proxy import Proxy
from tests.support import assert_held, await_waiting, one_task, sample

POLICY = Policy("api", FixedWindow("2/300d"))


def admits(**settings):
    app = Celery(set_as_current=False)
    app.conf.update({"broker_url": "memory://"} | settings)
    return sum(Governor(app).try_acquire(POLICY).allowed for _ in range(6)) == 2  # a slow reply also refuses one


def test_passwords_databases_and_prefixes(new_redis):
    server = new_redis("--requirepass", "p@ss/word")
    place = f"127.0.0.1:{server.port}"
    assert admits(
        broker_url=f"redis://:p%40ss%2Fword@{place}/1", broker_transport_options={"global_keyprefix": "shop:"}
    )
    assert admits(result_backend=f"redis://{place}/2", redis_password="p@ss/word")
    assert admits(governor_redis_url=f" redis://default:p%40ss%2Fword@{place}?db=3&socket_timeout=5 ")
    assert admits(broker_url=[f"redis://:p%40ss%2Fword@{place}/4", f"redis://127.0.0.1:{free_port()}"])
    client = Client("127.0.0.1", server.port, db=1, password="p@ss/word")
    assert {key[:18] for key in client.scan_iter()} == {b"shop:{governor}:1:"}
    assert set(client.info("keyspace")) == {"db1", "db2", "db3", "db4"}
    with pytest.raises(StoreError, match="credentials") as caught:
        admits(governor_redis_url=f"redis://:hunter2@{place}")
    assert "hunter2" not in str(caught.value)


def test_unix_sockets(new_redis, tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "s"
    server = new_redis("--unixsocket", str(path))
    assert admits(broker_url=f"redis+socket://{path}?virtual_host=1")
    assert admits(result_backend=f"socket://{path}?virtual_host=2")
    assert admits(governor_redis_url=f"unix://{path}?db=3")
    assert set(server.client.info("keyspace")) == {"db1", "db2", "db3"}


def tls_server(new_redis, tmp_path, *, checks_clients):
    """Returns its key, its certificate and its port."""
    key, cert, port = tmp_path / "key", tmp_path / "cert", free_port()
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", cert], check=True, capture_output=True)
    clients = f"tls-ca-cert-file {cert}" if checks_clients else "tls-auth-clients no"
    try:
        new_redis(config=f"tls-port {port}\ntls-cert-file {cert}\ntls-key-file {key}\n{clients}\n")
    except SystemExit:
        pytest.skip("this build of Redis has no TLS")
    return key, cert, port


def test_tls(new_redis, tmp_path):
    _, cert, port = tls_server(new_redis, tmp_path, checks_clients=False)
    place, options = f"127.0.0.1:{port}", {"ssl_cert_reqs": 2, "ssl_ca_certs": str(cert)}
    assert admits(broker_url=f"rediss://{place}/1?ssl_cert_reqs=CERT_REQUIRED&ssl_ca_certs={cert}")
    assert admits(broker_url=f"redis://{place}/2", broker_use_ssl=options)
    assert admits(result_backend=f"rediss://{place}/3", redis_backend_use_ssl=options)
    assert admits(governor_redis_url=f"rediss://{place}/4?ssl_cert_reqs=CERT_NONE")
    with pytest.raises(StoreError, match=r"over a certificate.*CERTIFICATE_VERIFY_FAILED") as caught:
        admits(governor_redis_url=f"rediss://{place}/5")
    assert not isinstance(caught.value, Outage)


def test_an_acl_user_with_a_key_prefix_runs_a_fleet(fleet, new_redis):
    server = new_redis()
    server.client.execute_command("ACL SETUSER shop on >hunter2 ~shop:* &* +@all -@dangerous")
    url = f"redis://shop:hunter2@127.0.0.1:{server.port}/0"
    fleet.define(
        one_task('LeakyBucket("20/s")'), broker_url=url, broker_transport_options={"global_keyprefix": "shop:"}
    )
    fleet.start()
    fleet.send("call", range(50))
    assert_held(fleet, 50, 20)
    assert server.client.hlen("shop:unacked") == 0
    assert "hunter2" not in fleet.log()


@pytest.mark.parametrize("role", ["limiter", pytest.param("broker", marks=pytest.mark.chaos)])
def test_sentinel_fails_over_in_a_backlog(fleet, new_redis, role):
    master = new_redis("--repl-diskless-sync-delay", "0")
    replica = new_redis("--replicaof", "127.0.0.1", str(master.port))
    until(lambda: replica.client.info()["master_link_status"] == "up")
    config = f"sentinel monitor main 127.0.0.1 {master.port} 1\nsentinel down-after-milliseconds main 1000\n"
    sentinel = new_redis("--sentinel", config=config)
    until(lambda: sentinel.client.sentinel_slaves("main"))
    url = f"sentinel://127.0.0.1:{free_port()};sentinel://127.0.0.1:{sentinel.port}"
    settings = {"broker_url": url} if role == "broker" else {"governor_redis_url": url, "governor_park": True}
    fleet.define(one_task('LeakyBucket("20/s")'), broker_transport_options={"master_name": "main"}, **settings)
    fleet.start()
    fleet.send("call", range(100))
    fleet.wait(20)
    master.kill()
    assert_held(fleet, 100, 20)
    assert replica.client.info()["role"] == "master"


def cluster(new_redis, *options):
    """Three masters, and the index of the one that has our slot."""
    nodes = [new_redis("--cluster-enabled", "yes", *options) for _ in range(3)]
    for place, node in enumerate(nodes):
        node.client.execute_command("CLUSTER", "ADDSLOTS", *range(place * 5462, min(16_384, (place + 1) * 5462)))
        node.client.execute_command("CLUSTER", "MEET", "127.0.0.1", nodes[0].port)
    until(lambda: all(b"cluster_state:ok" in node.client.execute_command("CLUSTER", "INFO") for node in nodes))
    return nodes, nodes[0].client.execute_command("CLUSTER", "KEYSLOT", "{governor}") // 5462


@pytest.mark.parametrize("how", ["crash", pytest.param("planned", marks=pytest.mark.chaos)])
def test_a_cluster_fails_over_in_a_backlog(fleet, new_redis, how):
    options = ("--cluster-node-timeout", "1500", "--repl-diskless-sync-delay", "0")
    nodes, owner = cluster(new_redis, *options)
    master, replica = nodes[owner], new_redis("--cluster-enabled", "yes", *options)
    name = master.client.execute_command("CLUSTER", "MYID")
    for node in nodes:
        replica.client.execute_command("CLUSTER", "MEET", "127.0.0.1", node.port)
    until(lambda: name in replica.client.execute_command("CLUSTER", "NODES"))
    replica.client.execute_command("CLUSTER", "REPLICATE", name)
    until(lambda: replica.client.info()["master_link_status"] == "up")
    until(lambda: all(b"slave " + name in node.client.execute_command("CLUSTER", "NODES") for node in nodes))
    # The URL names only the node that fails, so the workers must have learned of the others.
    fleet.define(one_task('LeakyBucket("20/s")'), governor_redis_url=master.url, governor_park=True)
    fleet.start()
    fleet.send("call", range(80))
    fleet.wait(20)
    master.kill() if how == "crash" else replica.client.execute_command("CLUSTER", "FAILOVER")
    assert_held(fleet, 80, 20)
    assert replica.client.info()["role"] == "master"


def test_a_cluster_holds_the_line_and_follows_its_slot(fleet, new_redis):
    nodes, owner = cluster(new_redis)
    fleet.define(
        one_task('LeakyBucket("20/s"), fair_by="tenant"'), governor_redis_url=nodes[owner - 1].url, governor_park=True
    )
    fleet.start()
    Governor(fleet.app).pause("api")
    fleet.send("call", [(n, f"{{{n % 5}}}") for n in range(50)])
    await_waiting(fleet, 50)
    assert [node.client.dbsize() > 0 for node in nodes] == [place == owner for place in range(3)]
    Governor(fleet.app).resume("api")
    assert_held(fleet, 50, 20)


def test_a_failover_list_is_one_limiter(new_redis):
    first, spare = new_redis(), new_redis()
    for url in (f"{first.url};{spare.url}", [first.url, spare.url]):
        first.client.flushall()
        governor = Governor(Celery(broker=url, set_as_current=False))
        answers = []
        for _ in range(4):
            answers.append(governor.try_acquire(POLICY).allowed)
            first.client.client_kill_filter(_type="normal", skipme=True)
        assert answers == [True, True, False, False]
    first.kill()
    with pytest.raises(Outage, match=f"127.0.0.1:{first.port} cannot"):
        governor.status()
    assert spare.client.dbsize() == 0


def test_a_server_that_refuses_undeclared_keys_is_named(fleet, redis, stack):
    def as_dragonfly(command, forward):
        """Redis shows which keys a script touches when an ACL user may use only those that the call lists."""
        if command[0] not in (b"EVAL", b"EVALSHA"):
            return forward()
        declared = [b"~" + key for key in command[3 : 3 + int(command[2])]]
        redis.client.execute_command("ACL", "SETUSER", "default", "resetkeys", *declared)
        reply = forward()
        redis.client.execute_command("ACL", "SETUSER", "default", "allkeys")
        if reply.startswith(b"-") and (b"access" in reply or b"permission" in reply):
            return b"-ERR Error running script: @user_script:2: script tried accessing undeclared key, key: k\r\n"
        return reply

    proxy = stack.enter_context(Proxy(redis.port, as_dragonfly))
    fleet.define(one_task('LeakyBucket("1/s")'), governor_redis_url=proxy.url, broker_url="memory://")
    remedy = "--default_lua_flags=allow-undeclared-keys"
    assert any(fault and remedy in text for fault, text in Governor(fleet.app).check())
    with pytest.raises(ConfigurationError, match=remedy):
        Governor(fleet.app).try_acquire(POLICY)
    worker = fleet.launch()
    assert worker.popen.wait(60) != 0
    assert remedy in worker.log()


@pytest.mark.parametrize("step", sample("-3600", chaos=["+3600"]))
def test_the_redis_clock_steps(fleet, new_redis, faketime, tmp_path, step):
    clock = tmp_path / "clock"
    clock.write_text("+0")
    library = subprocess.check_output(["faketime", "now", "printenv", "LD_PRELOAD"], text=True).strip()
    # With libc's allocator, since faketime deadlocks in jemalloc.
    variables = f"LD_PRELOAD={library}:libc.so.6 FAKETIME_TIMESTAMP_FILE={clock}"
    variables += " FAKETIME_NO_CACHE=1 FAKETIME_DONT_FAKE_MONOTONIC=1"
    limiter = new_redis(wrapper=("env", *variables.split()))
    fleet.define(one_task('LeakyBucket("20/s")'), governor_redis_url=limiter.url, governor_park=True)
    fleet.start()
    fleet.send("call", range(80))
    fleet.wait(20)
    clock.write_text(step)
    assert abs(limiter.client.time()[0] - time.time() - int(step)) < 60
    assert_held(fleet, 80, 20)
