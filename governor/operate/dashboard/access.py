"""Who may see the dashboard, and which requests may change anything."""

import os
import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Any, Self
from urllib.parse import urlsplit

from flask import Flask, Response, g, request

from governor.app.settings import setting
from governor.errors import ConfigurationError
from governor.model.rates import brief

_COOKIE = "governor_csrf"
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


@dataclass(frozen=True, repr=False)
class Access:
    password: str | None
    hosts: frozenset[str]
    """The names that the user gave. `.example.com` takes in its subdomains, and `*` any name."""
    own: frozenset[str] = frozenset()
    """The names of the address that our own server listens on."""

    @classmethod
    def of(cls, app: Any, own: Iterable[str] = ()) -> Self:
        password, hosts = _option(app, "password"), _option(app, "hosts") or ()
        if password is not None and not isinstance(password, str):
            raise ConfigurationError("governor_dashboard_password must be text")
        if not isinstance(hosts, Iterable):
            raise ConfigurationError(f"governor_dashboard_hosts must be a list of host names, not {brief(hosts)}")
        listed = hosts.replace(",", " ").split() if isinstance(hosts, str) else hosts
        return cls(password, frozenset(map(_pattern, listed)), frozenset(map(host_name, own)))

    def guard(self, site: Flask) -> None:
        site.before_request(self._refusal)
        site.after_request(_finish)
        site.jinja_env.globals["csrf_token"] = _token

    def _refusal(self) -> Response | None:
        # A page elsewhere can point a name of its own at our address, and would then be our origin.
        name = host_name(request.headers.get("Host") or request.environ.get("SERVER_NAME", ""))
        if not self.answers_to(name):
            return _plain(400, "The dashboard does not answer to this host name. Add it to governor_dashboard_hosts.")
        if self.password:
            given = request.authorization and request.authorization.password
            if not _same(given or "", self.password):
                refusal = _plain(401, "Give the dashboard's password, with any user name.")
                refusal.headers["WWW-Authenticate"] = 'Basic realm="celery-governor", charset="UTF-8"'
                return refusal
        elif not self.hosts and (peer := _address(request.remote_addr or "")) and not peer.is_loopback:
            return _plain(
                403,
                "The dashboard answers only its own machine. Set governor_dashboard_password; "
                "or, behind a login of your own, name its host in governor_dashboard_hosts.",
            )
        if request.method == "POST" and not _is_our_form():
            return _plain(403, "Nothing was changed: the form failed its CSRF check. Reload the page and try again.")
        return None

    def answers_to(self, name: str) -> bool:
        everywhere = any((address := _address(own)) and address.is_unspecified for own in self.own)
        if is_loopback(name) or name in self.own or (everywhere and _address(name)):
            return True
        return any(host in ("*", name) or (host[0] == "." and f".{name}".endswith(host)) for host in self.hosts)


def host_name(text: str) -> str:
    """The name in a Host header, an address or a URL; "" if there is none."""
    if address := _address(text := text.strip()):
        return str(address)
    try:
        return (urlsplit(text if "://" in text else f"//{text}").hostname or "").rstrip(".")
    except ValueError:
        return ""


def is_loopback(name: str) -> bool:
    return address.is_loopback if (address := _address(name)) else name == "localhost"


def _address(text: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(text)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _option(app: Any, name: str) -> Any:
    return setting(app, f"dashboard_{name}") or os.environ.get(f"GOVERNOR_DASHBOARD_{name.upper()}", "").strip() or None


def _pattern(host: object) -> str:
    name = re.sub(r"^\*\.", ".", host_name(str(host)))
    if not re.fullmatch(r"\*|[a-z\d_.:-]+", name):
        raise ConfigurationError(f"governor_dashboard_hosts: {brief(host)} is not a host name like 'ops.example.com'")
    return name


def _is_our_form() -> bool:
    """The token is compared with a cookie, so processes share no secret.

    Another port or a sibling domain can plant that cookie, so the browser's word on the origin must agree too.
    """
    if site := request.headers.get("Sec-Fetch-Site"):
        ours = site in ("same-origin", "none")
    else:
        ours = request.origin is None or request.origin.partition("://")[2].lower() == request.host.lower()
    cookie = request.cookies.get(_COOKIE)
    return bool(ours and cookie and _same(request.form.get("csrf_token", ""), cookie))


def _token() -> str:
    return str(request.cookies.get(_COOKIE) or g.setdefault("new_token", secrets.token_urlsafe(24)))


def _finish(response: Response) -> Response:
    response.headers.update(_HEADERS)
    response.headers.setdefault("Cache-Control", "no-store")
    if token := g.get("new_token"):
        path = request.script_root or "/"
        response.set_cookie(_COOKIE, token, path=path, httponly=True, samesite="Lax", secure=request.is_secure)
    return response


def _same(given: str, right: str) -> bool:
    return secrets.compare_digest(given.encode(errors="replace"), right.encode(errors="replace"))


def _plain(status: int, text: str) -> Response:
    return Response(text + "\n", status, mimetype="text/plain")
