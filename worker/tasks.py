import json
import os
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, build_opener

from governor import GovernedTask, RetryAfter, observe, settle
from worker.app import app

VENDOR_URL = os.environ.get("VENDOR_URL", "http://127.0.0.1:8080")
_client = build_opener()  # made ahead of time: slow set-up inside a task would bunch its first calls


class VendorError(Exception):
    """Unlike `HTTPError`, it can be stored as a task's result."""


def post(path: str, **fields: object) -> Any:
    request = Request(VENDOR_URL + path, json.dumps(fields).encode(), {"Content-Type": "application/json"})
    try:
        with _client.open(request, timeout=30) as response:
            observe(response.headers)
            return json.load(response)
    except HTTPError as error:
        if error.code == 429 and b"insufficient_quota" not in error.read():  # no wait cures a spent account
            raise RetryAfter(error.headers, everyone=True) from None
        raise VendorError(f"{path} answered {error.code}") from None


@app.task(base=GovernedTask, rate_limit="20/s")
def send_sms(to: str, text: str) -> None:
    post("/sms", to=to, text=text)


@app.task  # a plain task: the policy on its queue governs it
def send_mail(to: str, subject: str) -> None:
    post("/mail", to=to, subject=subject)


@app.task(base=GovernedTask, policy="llm")
def summarise(tenant: str, text: str, tokens: int) -> str:
    """`tokens` is the most that the call can use; `settle` refunds the rest, as this vendor does."""
    reply = post("/llm", tenant=tenant, text=text, max_tokens=tokens)
    settle(tokens=reply["tokens"])
    return str(reply["summary"])
