"""Fields on several lines, as each HTTP client returns them from a real response."""

import http.client
import threading
import urllib.error
import urllib.request
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest
import requests
import urllib3

from governor import RetryAfter

HEADER_LINES = [
    ("RateLimit", '"second";a=4;w=1'),
    ("RateLimit-Policy", '"second";q=5;w=1'),
    ("ratelimit", '"minute";a=0;w=30'),
    ("RateLimit-Policy", '"minute";q=100;w=60, "day";q=1000;w=86400'),
    ("RateLimit", '"day";a=900;w=4000'),
]


class ThrottlingHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response_only(429)
        for name, value in HEADER_LINES:
            self.send_header(name, value)
        self.end_headers()


@pytest.fixture(scope="module")
def port():
    with HTTPServer(("127.0.0.1", 0), ThrottlingHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.server_port
        server.shutdown()


def fetch_header_containers(port):
    url = f"http://127.0.0.1:{port}/"
    with requests.Session() as session:
        session.trust_env = False
        yield "requests", session.get(url).headers
    headers = httpx.get(url, trust_env=False).headers
    yield "httpx", headers
    yield "pairs of bytes, as in aiohttp's raw_headers", tuple(headers.raw)
    yield "lists, as in ASGI", [list(pair) for pair in headers.raw]
    yield "a list for each name", {name: headers.get_list(name) for name in headers}
    yield "urllib3", urllib3.request("GET", url, retries=False).headers
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/")
        with connection.getresponse() as response:
            yield "http.client", response.getheaders()
    with pytest.raises(urllib.error.HTTPError) as raised:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url)
    with raised.value as response:
        yield "urllib", response.headers


def test_every_line_of_a_field_is_parsed(port):
    for client, headers in fetch_header_containers(port):
        error = RetryAfter(headers)
        quotas = [(quota.left, quota.most, quota.period_seconds) for quota in error.quotas]
        assert (error.seconds, quotas) == (30, [(0, 100, 60), (4, 5, 1), (900, 1000, 86_400)]), client


@pytest.mark.parametrize(
    "lines",
    [
        [("Retry-After", "30")] * 2,
        [("X-RateLimit-Remaining", "0"), ("X-RateLimit-Reset", "30s")] * 2,
        [("RateLimit", "limit=10, remaining=0"), ("RateLimit", "reset=30")],
        [("RateLimit", '"day";a=5;w=900,\r\n "minute";a=0;w=30')],
        [("Date", "Sat, 01 May 2021 12:00:00 GMT"), ("Retry-After", "Sat, 01 May 2021 12:00:30 GMT")] * 2,
    ],
)
def test_repeated_and_folded_lines(lines):
    assert RetryAfter(lines).seconds == pytest.approx(30)
