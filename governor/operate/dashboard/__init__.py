"""The web page for whoever is on call. It needs the `dashboard` extra."""

from governor.operate.dashboard.server import application, serve

__all__ = ["application", "serve"]
