"""Puts the WSGI app together, and serves it."""

import logging
import signal
import socket
import threading
from contextlib import suppress
from typing import Any
from wsgiref.types import WSGIApplication

import click
from flask import Flask
from waitress.server import create_server

from governor.errors import ConfigurationError, GovernorError, StoreError
from governor.operate import binding
from governor.operate.dashboard import changes, pages, plot, reasons, words
from governor.operate.dashboard.access import Access, host_name, is_loopback
from governor.operate.dashboard.source import Source

_LARGEST_FORM = 256 * 1024  # bytes


def application(operator: Source, allow_changes: bool = False) -> WSGIApplication:
    """The dashboard as a WSGI app. It opens no connection until it is asked for a page."""
    return _site(operator, allow_changes, Access.of(operator.app))


def serve(operator: Source, host: str = "127.0.0.1", port: int = 9810, allow_changes: bool = False) -> None:
    """Serves the dashboard until it is interrupted."""
    name = host_name(host)
    access = Access.of(operator.app, [name] if is_loopback(name) else [name, socket.gethostname()])
    if not is_loopback(name) and not access.password:
        raise ConfigurationError(
            f"on {host!r} others can reach the dashboard, so it needs a password: "
            "set GOVERNOR_DASHBOARD_PASSWORD in the environment, or the setting governor_dashboard_password"
        )
    with suppress(StoreError):  # a bad policy should stop it now, but an outage is when it is wanted most
        operator.status()
    site, listener = _site(operator, allow_changes, access), _listen(name, port)
    server = create_server(site, sockets=[listener], threads=8, max_request_body_size=_LARGEST_FORM, ident="governor")
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # it warns whenever a request waits for a thread
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a change under way may finish
    shown = f"[{name}]" if ":" in name else name
    url = f"http://{shown}:{listener.getsockname()[1]}/"
    click.echo(f"Serving the dashboard at {url} ({'changes allowed' if allow_changes else 'read-only'})")
    with listener, suppress(KeyboardInterrupt):
        server.run()


def _listen(name: str, port: int) -> socket.socket:
    try:
        family, *_, address = min(socket.getaddrinfo(name, port, type=socket.SOCK_STREAM))  # IPv4 if it has both
        return socket.create_server(address[:2], family=family)
    except (OSError, UnicodeError) as error:
        raise GovernorError(f"cannot listen on {name}:{port}: {getattr(error, 'strerror', error)}") from None


def _site(operator: Source, allow_changes: bool, access: Access) -> Flask:
    site = Flask(__package__)
    site.config["MAX_CONTENT_LENGTH"] = _LARGEST_FORM
    site.jinja_options = {"trim_blocks": True, "lstrip_blocks": True}
    shared: dict[str, Any] = {"allow_changes": allow_changes, "app_name": operator.app.main}
    site.jinja_env.globals.update(shared, binding=binding, plot=plot, reasons=reasons)
    site.jinja_env.filters.update(words.FILTERS)
    site.jinja_env.tests["nameable"] = words.is_nameable
    access.guard(site)
    pages.add(site, operator)
    changes.add(site, operator, allow_changes)
    return site
