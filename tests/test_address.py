"""How settings become the limiter's address."""

import socket

import pytest
from celery import Celery

from governor import ConfigurationError
from governor.app.settings import limiter_address, limiter_is_broker, store_of

A, B = "redis://127.0.0.1:1/0", "redis://127.0.0.1:2/0"
WANTED = {"socket_timeout": 4.5, "socket_connect_timeout": 3, "socket_keepalive": True, "health_check_interval": 9}
AS_TEXT = {name: str(value) for name, value in WANTED.items()}
QUERY = "?" + "&".join(f"{name}={value}" for name, value in WANTED.items())


def app_with(**settings):
    app = Celery(set_as_current=False)
    app.conf.update({"broker_url": "memory://"} | settings)
    return app


def socket_options(**settings):
    return {name: value for name, value in limiter_address(app_with(**settings)).options.items() if name in WANTED}


@pytest.mark.parametrize(
    "settings",
    [
        {"broker_url": A + QUERY},
        {"broker_url": A, "broker_transport_options": WANTED},
        {"broker_url": A + "?socket_timeout=60", "governor_redis_options": AS_TEXT},
        {"governor_redis_url": A + QUERY},
        {"governor_redis_url": A, "governor_redis_options": AS_TEXT},
        {"result_backend": A + QUERY},
        {
            "result_backend": A,
            "redis_socket_timeout": "4.5",
            "redis_socket_connect_timeout": 3,
            "redis_socket_keepalive": True,
            "redis_backend_health_check_interval": 9,
        },
    ],
)
def test_socket_options_are_taken_from_wherever_they_are_set(settings):
    assert socket_options(**settings) == WANTED


def test_what_the_user_did_not_set_is_not_taken():
    assert socket_options(result_backend=A) == {}
    assert socket_options(broker_url=A, broker_transport_options={"socket_timeout": None}) == {}
    assert socket_options(broker_url=A + "?socket_keepalive=false") == {"socket_keepalive": False}


@pytest.mark.parametrize("query", ["socket_timeout=soon", "socket_timeout=-1", "socket_keepalive_options=5"])
def test_an_unreadable_option_is_named(query):
    with pytest.raises(ConfigurationError, match=query.partition("=")[0]):
        socket_options(broker_url=f"{A}?{query}")


@pytest.mark.parametrize("given", [{socket.TCP_KEEPCNT: 7}, {"TCP_KEEPCNT": "7"}, '{"TCP_KEEPCNT": 7}'])
def test_keepalive_reaches_the_socket(shared_redis, monkeypatch, given):
    calls, real = [], socket.socket.setsockopt
    monkeypatch.setattr(socket.socket, "setsockopt", lambda *words: (calls.append(words[1:]), real(*words)))
    options = {"socket_keepalive": "true", "socket_keepalive_options": given}
    store_of(app_with(broker_url=shared_redis.url, broker_transport_options=options)).link.call("PING")
    assert {(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1), (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 7)} <= set(calls)


@pytest.mark.parametrize(
    ("broker", "limiter", "same"),
    [(f"{A};{B}", None, True), ([A, B], B, True), (B, f"{A};{B}", False), (A, "redis://localhost:1/3", True)],
)
def test_the_limiter_is_the_broker_only_if_the_server_in_use_is_one_of_the_brokers(broker, limiter, same):
    assert limiter_is_broker(app_with(broker_url=broker, governor_redis_url=limiter), broker) is same
