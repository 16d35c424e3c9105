"""The asyncio client, on each way to address Redis."""

import asyncio
import ssl

import pytest
from celery import Celery
from redis.credentials import UsernamePasswordCredentialProvider

from governor import Concurrency, FixedWindow, Governor, Policy, StoreError
from lab.process import until
from tests.faults.test_setups import cluster, tls_server

POLICY = Policy("api", FixedWindow("3/300d"), Concurrency(9))


def governor_of(**settings):
    app = Celery(set_as_current=False)
    app.conf.update({"broker_url": "memory://"} | settings)
    return Governor(app, [POLICY])


def admits(between=lambda: None, **settings):
    """Whether both forms spend one budget, and `between` loses none of it."""
    governor = governor_of(**settings)

    async def main():
        async with governor.acquire("api", timeout=30):
            pass
        await asyncio.to_thread(between)
        async with governor.acquire("api", timeout=30):
            return [governor.try_acquire("api").allowed, (await governor.try_acquire_async("api")).allowed]

    return asyncio.run(main()) == [True, False]


def test_passwords_sockets_and_hang_ups(new_redis, tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "s"
    server = new_redis("--unixsocket", str(path))
    place, provider = f"127.0.0.1:{server.port}", UsernamePasswordCredentialProvider("shop", "p@ss")
    server.client.execute_command("ACL SETUSER shop on >p@ss ~* &* +@all")
    assert admits(server.client.script_flush, broker_url=f"redis+socket://{path}?virtual_host=1")
    assert admits(
        lambda: server.client.client_kill_filter(_type="normal", skipme=True),
        broker_url=f"redis://shop:p%40ss@{place}/2?health_check_interval=0.001&socket_keepalive=true",
    )
    assert admits(broker_url=f"redis://{place}/3", broker_transport_options={"credential_provider": provider})
    assert set(server.client.info("keyspace")) == {"db1", "db2", "db3"}
    with pytest.raises(StoreError, match="credentials") as caught:
        admits(governor_redis_url=f"redis://shop:hunter2@{place}")
    assert "hunter2" not in str(caught.value)


def test_tls(new_redis, tmp_path):
    key, cert, port = tls_server(new_redis, tmp_path, checks_clients=True)
    mine = {"ssl_certfile": str(cert), "ssl_keyfile": str(key)}
    checked = mine | {"ssl_cert_reqs": ssl.CERT_REQUIRED, "ssl_ca_certs": str(cert)}
    assert admits(broker_url=f"rediss://127.0.0.1:{port}/1", broker_use_ssl=checked)
    assert admits(broker_url=f"rediss://127.0.0.1:{port}/2?ssl_cert_reqs=CERT_NONE", broker_use_ssl=mine)


@pytest.mark.chaos
def test_sentinel_fails_over(new_redis):
    master = new_redis("--repl-diskless-sync-delay", "0")
    replica = new_redis("--replicaof", "127.0.0.1", str(master.port))
    until(lambda: replica.client.info()["master_link_status"] == "up")
    config = f"sentinel monitor main 127.0.0.1 {master.port} 1\nsentinel down-after-milliseconds main 500\n"
    sentinel = new_redis("--sentinel", config=config)
    until(lambda: sentinel.client.sentinel_slaves("main"))

    def crash():
        master.client.set("last", 1)
        until(lambda: replica.client.get("last"))
        master.kill()

    assert admits(crash, governor_redis_url=f"sentinel://127.0.0.1:{sentinel.port}?master_name=main")
    assert replica.client.info()["role"] == "master"


@pytest.mark.chaos
def test_a_cluster_is_asked_at_the_node_that_has_our_slot(new_redis):
    nodes, owner = cluster(new_redis)
    assert admits(governor_redis_url=nodes[owner - 1].url)
    assert [bool(node.client.dbsize()) for node in nodes] == [place == owner for place in range(3)]
