"""A stand-in for an SMS, mail and LLM vendor. It keeps its own quotas, and answers 429 past them.

POST /sms, /mail and /llm are the API. POST /quota {"share": 0.5} scales every quota, and GET / reports.
The tenant "spent" has an account with no credit left.
"""

import argparse
import json
import threading
import time
import zlib
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from worker.quotas import Bucket, Quota, Sliding, report

PER_SECOND = {"sms": 20, "mail": 50, "llm": 12}  # for the LLM, of each tenant
TOKENS, TOKEN_BURST = 20_000, 10_000
BUCKETS = {"requests": (40, 10), "tokens": (TOKENS, TOKEN_BURST)}  # the LLM's: a second, and in a burst
IN_FLIGHT = 8


class Vendor:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.share = 1.0
        self.grace = 0.1  # seconds allowed for the time that calls take to get here
        self.in_flight = 0
        self.stats: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        self._recent: dict[str, Quota] = {}
        self._buckets = {name: Bucket(burst) for name, (_, burst) in BUCKETS.items()}

    def admit(self, service: str, tenant: str, tokens: int) -> tuple[bool, dict[str, str]]:
        """Whether the call fits, and the headers that say what is left."""
        now, stats = time.time(), self.stats[service]
        stats["seconds"] = now - stats.setdefault("first", now)
        recent = self._recent.setdefault(f"{service} {tenant}", Sliding(PER_SECOND[service]))
        recent.period, buckets = 1 - self.grace, self._buckets if service == "llm" else {}
        for name, bucket in buckets.items():
            rate, burst = BUCKETS[name]
            bucket.count, bucket.period = burst + rate * self.grace, burst / rate + self.grace
        costs = {recent: 1} | {bucket: tokens if name == "tokens" else 1 for name, bucket in buckets.items()}
        for quota in costs:
            quota.share = self.share
        fits = all(quota.left(now) >= cost for quota, cost in costs.items())
        fits &= service != "llm" or self.in_flight < self.share * IN_FLIGHT
        stats["served" if fits else "refused"] += 1
        if fits:
            for quota, cost in costs.items():
                quota.take(now, cost)
            stats["tokens"] += tokens
            self.in_flight += service == "llm"
        reports = (report("openai", name, bucket, now) for name, bucket in buckets.items())
        return fits, {header: value for one in reports for header, value in one.items()}


class Handler(BaseHTTPRequestHandler):
    vendor = Vendor()

    def do_GET(self) -> None:
        with self.vendor.lock:
            stats = {name: {"served": 0, "refused": 0} | found for name, found in self.vendor.stats.items()}
        self._reply(200, stats)

    def do_POST(self) -> None:
        vendor, service = self.vendor, self.path.strip("/")
        call = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if service == "quota":
            vendor.share, vendor.grace = call.get("share", vendor.share), call.get("grace", vendor.grace)
            return self._reply(200, {})
        if call.get("tenant") == "spent":
            return self._reply(429, {"error": "insufficient_quota"})
        text = call.get("text", "")
        tokens = call.get("max_tokens", 0) * (40 + zlib.crc32(text.encode()) % 61) // 100
        with vendor.lock:
            admitted, headers = vendor.admit(service, call.get("tenant", ""), tokens)
        if not admitted:
            return self._reply(429, {"error": "over quota"}, headers | {"Retry-After": "1"})
        if service == "llm":
            time.sleep(0.02 + tokens / 10_000)
            with vendor.lock:
                vendor.in_flight -= 1
        return self._reply(200, {"summary": text[:20], "tokens": tokens}, headers)

    def _reply(self, code: int, body: object, headers: dict[str, str] | None = None) -> None:
        self.send_response(code)
        for header, value in (headers or {}).items():
            self.send_header(header, value)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, format: str, *args: Any) -> None:
        """A line for each call would drown the workers' logs."""


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8080)
    options = parser.parse_args()
    ThreadingHTTPServer.request_queue_size = 128
    ThreadingHTTPServer((options.host, options.port), Handler).serve_forever()
