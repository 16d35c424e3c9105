"""A stand-in on loopback for OpenAI's and Anthropic's APIs, and for one of AWS's, all behind the given quotas."""

import json
import math
import random
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple, Self

from worker.quotas import Quota, report

OUTPUT = 10  # tokens in every answer
Reply = tuple[int, dict[str, str], dict[str, Any]]


class Call(NamedTuple):
    at: float
    prompt: str
    served: bool


class Api(ThreadingHTTPServer):
    """`quotas` go by the vendors' names: requests, tokens, input-tokens and output-tokens. A reply takes `delay`."""

    request_queue_size = 512

    def __init__(self, quotas: dict[str, Quota], delay: tuple[float, float] = (0, 0)) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.quotas, self.delay, self.spent = quotas, delay, False
        self.calls: list[Call] = []
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def cut(self, share: float) -> None:
        with self._lock:
            for quota in self.quotas.values():
                quota.take(time.time(), 0)
                quota.share = share

    def answer(self, path: str, request: dict[str, Any]) -> Reply:
        style = {"/v1/chat/completions": "openai", "/v1/messages": "anthropic"}.get(path, "github")
        prompt = request["messages"][0]["content"] if "messages" in request else ""
        size, most = len(prompt) // 4 + 1, request.get("max_completion_tokens") or request.get("max_tokens", 0)
        # OpenAI keeps the most that a call could use charged. Anthropic charges what it did use.
        costs = {"requests": 1, "tokens": max(size, most), "input-tokens": size, "output-tokens": OUTPUT}
        with self._lock:
            now, headers = time.time(), dict[str, str]()
            waits = [q.wait(now, costs[name]) for name, q in self.quotas.items() if q.left(now) < costs[name]]
            self.calls.append(Call(now, prompt, not waits and not self.spent))
            if self.spent:
                return 429, {}, _SPENT[style]
            for name, quota in self.quotas.items():
                quota.take(now, 0 if waits else costs[name])
                headers |= report(style, name, quota, now)
        if waits:
            return 429, headers | {"retry-after": str(math.ceil(max(waits)))}, _REFUSED[style]
        time.sleep(random.uniform(*self.delay))
        return 200, headers, _completion(style, size)


def _completion(style: str, size: int) -> dict[str, Any]:
    if style == "openai":
        choice = {"index": 0, "message": {"role": "assistant", "content": "done"}, "finish_reason": "stop"}
        usage = {"prompt_tokens": size, "completion_tokens": OUTPUT, "total_tokens": size + OUTPUT}
        return {"id": "1", "object": "chat.completion", "created": 0, "model": "m", "choices": [choice], "usage": usage}
    message = {"id": "1", "type": "message", "role": "assistant", "content": [{"type": "text", "text": "done"}]}
    return message | {"usage": {"input_tokens": size, "output_tokens": OUTPUT}} if style == "anthropic" else {}


_REFUSED: dict[str, dict[str, Any]] = {
    "openai": {"error": {"message": "Rate limit reached", "type": "requests", "code": "rate_limit_exceeded"}},
    "anthropic": {"type": "error", "error": {"type": "rate_limit_error", "message": "Rate limit reached"}},
    "github": {"__type": "ThrottlingException", "message": "Rate exceeded"},
}
_SPENT: dict[str, dict[str, Any]] = {
    "openai": {"error": {"message": "No credit", "type": "insufficient_quota", "code": "credit_balance_exhausted"}},
    "anthropic": {
        "type": "error",
        "error": {"type": "rate_limit_error", "details": {"error_code": "enforced_spend_limit_reached"}},
    },
}


class _Handler(BaseHTTPRequestHandler):
    server: Api
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(ConnectionError, json.JSONDecodeError):  # a worker was stopped in mid-call
            super().handle()

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        code, headers, fields = self.server.answer(self.path, request)
        body = json.dumps(fields).encode()
        self.send_response(code)
        for name, value in (headers | {"Content-Type": "application/json", "Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """`calls` is the record."""
