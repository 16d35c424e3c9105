"""`celery governor …`. Every `celery` command imports this module, so the heavy imports are lazy."""

import json
import sys
from typing import Any

import click

from governor.app import hook
from governor.errors import GovernorError
from governor.operate.extras import needing
lazy from governor.app.settings import is_enabled
lazy from governor.client import Governor
lazy from governor.operate import view
lazy from governor.operate.binding import find_longer_pause
lazy from governor.operate.purge import read_duration
lazy from governor.operate.results import Override, PolicyStatus
lazy from governor.store.names import Typed

hook.connect()


def _typed(ctx: click.Context, option: click.Parameter, key: str | None) -> str | None:
    return None if key is None else Typed(key)


_key = click.option("--key", metavar="NAME=VALUE", callback=_typed, help="Only this key, such as tenant=7.")
_limit = click.option("--limit", metavar="NAME", help="Which limit, if the policy has several.")
_UNSEEN = "matched nothing: no task with that key is waiting, or on record. Check its spelling."
_policy = click.argument("policy")
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except GovernorError as error:
            raise click.ClickException(str(error)) from None


def _print_version(ctx: click.Context, option: click.Parameter, is_requested: bool) -> None:
    """The installed metadata would be stale in an editable install. The package is loaded before this module is."""
    if is_requested and not ctx.resilient_parsing:
        click.echo(f"celery-governor {sys.modules['governor'].__version__}")
        ctx.exit()


@click.group(cls=_Commands)
@click.option(
    "--version", is_flag=True, is_eager=True, expose_value=False, callback=_print_version, help="Print the version."
)
def governor() -> None:
    """Inspect and change fleet-wide rate limits."""


def _open(*, even_off: bool = False) -> Governor:
    app = click.get_current_context().obj.app
    app.loader.import_default_modules()
    if not (even_off or is_enabled(app)):
        raise GovernorError("governor_enabled is False, so every limit is off and there is nothing to show or change")
    return Governor(app)


def _scope(policy: str, key: str | None) -> str:
    return repr(policy) if key is None else f"one key of {policy!r}"


def _state(limiter: Governor, policy: str, key: str | None = None) -> PolicyStatus:
    return limiter.status(policy, key=key)["policies"][0]


def _is_new(state: PolicyStatus, overrides: list[Override]) -> bool:
    """Whether there is no sign of the key that it was read for."""
    used = any(limit["used"] for limit in state["limits"] if limit["keyed"])
    return not (used or state["waiting"] or any(one["key"] == state["key"] for one in overrides))


def _where(ctx: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, str] | None:
    where: dict[str, str] = {}
    for name, equals, value in (map(str.strip, text.partition("=")) for text in given):
        if not (name and equals) or name in where:
            raise click.BadParameter("give each argument once, as in campaign=42")
        where[name] = value
    return where or None


@governor.command()
@click.argument("policy", required=False)
@_key
@_json
@click.option("--watch", is_flag=True, help="Keep the view live, with the last minute's history.")
def status(policy: str | None, key: str | None, as_json: bool, watch: bool) -> None:
    """Show what is waiting, and why."""
    limiter = _open()
    for _ in view.ticks(watch) if as_json else ():
        click.echo(json.dumps(limiter.status(policy, key=key), indent=None if watch else 2))
    if not as_json:
        (view.watch if watch else view.show)(lambda: limiter.status(policy, key=key)["policies"])
        if key is not None and all(
            _is_new(one, one["overrides"]) for one in limiter.status(policy, key=key)["policies"]
        ):
            click.echo(f"The key {_UNSEEN}")


@governor.command()
@click.argument("task_id")
@_json
def find(task_id: str, as_json: bool) -> None:
    """Show where a task waits, and when it will start."""
    limiter = _open()
    found = limiter.find(task_id) or limiter.find(task_id.strip())
    if as_json:
        click.echo(json.dumps(found and dict(found), indent=2))
    if found is None:
        raise GovernorError("no such task is waiting: it is not in line yet, has started, or has another id")
    if not as_json:
        view.found(found)


@governor.command("list")
@_policy
@_key
@click.option("--limit", default=50, show_default=True, help="Tasks on a page.")
@click.option("--cursor", help="Where the last page ended.")
@_json
def list_(policy: str, key: str | None, limit: int, cursor: str | None, as_json: bool) -> None:
    """List the waiting tasks, a page at a time."""
    page = _open().waiting(policy, key=key, limit=limit, cursor=cursor)
    if as_json:
        return click.echo(json.dumps({"tasks": [dict(task) for task in page], "cursor": page.cursor}, indent=2))
    if not page:
        return click.echo(f"No {'more ' if cursor else ''}tasks are waiting under {_scope(policy, key)}.")
    view.page(page)
    if page.cursor:
        click.echo(f"For more, add --cursor {page.cursor}", err=True)


@governor.command("set", context_settings={"ignore_unknown_options": True})
@_policy
@click.argument("rate", nargs=-1, required=True)
@_limit
@_key
def set_(policy: str, rate: tuple[str, ...], limit: str | None, key: str | None) -> None:
    """Override a limit for the fleet, or for one key."""
    limiter = _open()
    before = _state(limiter, policy)
    name = limiter.set(policy, " ".join(rate), limit=limit, key=key)
    place = [one["name"] for one in before["limits"]].index(name)
    if key is not None and (key_name := before["limits"][place]["key_name"]):  # the limit has settled which is meant
        key = Typed(f"{key_name}={key.removeprefix(f'{key_name}=')}")
    state = _state(limiter, policy, key)
    # Say how it was read, since a bare number takes the period that was in force.
    click.echo(f"Set {name!r} to {state['limits'][place]['in_force']} for {_scope(policy, key)}.")
    if key is not None and _is_new(state, before["overrides"]):
        click.echo(f"But it {_UNSEEN}")


@governor.command()
@_policy
@_limit
@_key
def unset(policy: str, limit: str | None, key: str | None) -> None:
    """Remove overrides."""
    limiter = _open()
    if count := limiter.unset(policy, limit=limit, key=key):
        click.echo(f"Removed {view.counted(count, 'override')} for {_scope(policy, key)}.")
    else:
        click.echo(f"No override matched for {_scope(policy, key)}, so nothing changed.")
    if key is None or not count:
        view.rest("override", [one["key"] for one in _state(limiter, policy)["overrides"]])


@governor.command()
@_policy
@_key
@click.option("--for", "duration", metavar="TIME", help="Resume by itself after this long, such as 5m.")
def pause(policy: str, key: str | None, duration: str | None) -> None:
    """Hold a policy's tasks."""
    limiter = _open()
    seen = limiter.pause(policy, key=key, duration=duration)
    if duration and (longer := find_longer_pause(_state(limiter, policy, key), duration)):
        click.echo(f"A longer pause is in force for {_scope(policy, key)}, {view.format_hold_end(longer)}. It stays.")
    else:
        click.echo(f"Paused {_scope(policy, key)} {f'for {duration.strip()}' if duration else 'until it is resumed'}.")
    if not seen:
        click.echo(f"But it {_UNSEEN}")


@governor.command()
@_policy
@_key
def resume(policy: str, key: str | None) -> None:
    """End a pause, or a RetryAfter hold."""
    limiter = _open()
    if resumed := limiter.resume(policy, key=key):
        click.echo(f"Resumed {_scope(policy, key)}.")
    else:
        click.echo(f"No pause or hold matched for {_scope(policy, key)}, so nothing changed.")
    holds = _state(limiter, policy, key if resumed else None)["holds"]
    view.rest("hold", [one["key"] for one in holds if one["kind"] != "purge"])
    if purges := [one["key"] for one in holds if one["kind"] == "purge"]:
        view.rest("purge", purges)
        click.echo("Matching tasks fail as they arrive, until `purge --stop`.")


@governor.command()
@_policy
def reset(policy: str) -> None:
    """Start a policy's budgets afresh."""
    _open().reset(policy)
    click.echo(f"Reset the budgets of {policy!r}.")


@governor.command()
@_policy
@_key
@click.option("--where", metavar="ARG=VALUE", multiple=True, callback=_where, help="Only tasks with this argument.")
@click.option("--for", "duration", metavar="TIME", help="Also fail matching tasks that arrive in this time.")
@click.option("--stop", is_flag=True, help="End the purges that --for began; with --key or --where, only those.")
@click.option("--dry-run", is_flag=True, help="Only show what matches.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
def purge(
    policy: str,
    key: str | None,
    where: dict[str, str] | None,
    duration: str | None,
    stop: bool,
    dry_run: bool,
    yes: bool,
) -> None:
    """Discard waiting tasks; each ends as a failure."""
    if stop and (duration is not None or dry_run):
        raise click.UsageError("--stop cannot be combined with --for or --dry-run")
    if stop:
        return _stop_purge(_open(), policy, key, where)
    limiter, later = _open(), f"those that arrive in the next {duration.strip()}" if duration else ""
    read_duration(duration)
    selection = limiter.select(policy, key=key, where=where)
    view.selection(selection, _scope(policy, key))
    if not dry_run and (selection.count or duration):
        if not yes:
            click.confirm(f"Fail {view.counted(selection.count, 'task')}{later and ', and '}{later}?", abort=True)
        with view.progress("Purging", selection.count) as advance:
            count = limiter.purge(policy, key=key, where=where, duration=duration, progress=advance)
        click.echo(f"Purged {count:,} tasks.{later and f' Until `purge --stop`, {later} fail too.'}")
    state = _state(limiter, policy)
    if not duration and (state["unseen"] or state["in_broker"]):
        click.echo(f"But {view.unseen(state)}. Add --for 10m to fail those that match as they arrive.")


def _stop_purge(limiter: Governor, policy: str, key: str | None, where: dict[str, str] | None) -> None:
    if purge_count := limiter.stop_purge(policy, key=key, where=where):
        click.echo(f"Stopped {view.counted(purge_count, 'purge')} of {_scope(policy, key)}.")
    else:
        click.echo(f"No purge matched for {_scope(policy, key)}, so nothing changed.")
    view.rest("purge", [one["key"] for one in _state(limiter, policy)["holds"] if one["kind"] == "purge"])


@governor.command()
@_policy
def requeue(policy: str) -> None:
    """Hand every parked task back to the broker."""
    limiter = _open()
    with view.progress("Requeueing", _state(limiter, policy)["waiting"]) as advance:
        count = limiter.requeue(policy, progress=advance)
    click.echo(f"Requeued {count:,} tasks.")


@governor.command()
def check() -> None:
    """Validate the policies and the deployment."""
    findings = _open(even_off=True).check()
    for finding in sorted(findings, key=lambda finding: not finding.fault):
        tag = click.style("fault", fg="red") if finding.fault else click.style("note", fg="yellow")
        click.echo(f"{tag}: {finding.text}")
    if any(finding.fault for finding in findings):
        raise SystemExit(1)
    click.echo("No faults found.")


@governor.command()
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option("--port", default=9809, show_default=True, type=click.IntRange(0, 65535))
def metrics(host: str, port: int) -> None:
    """Serve Prometheus metrics for the whole fleet."""
    with needing("metrics"):
        from governor.operate.metrics import serve
    serve(_open(), host, port)


@governor.command()
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option("--port", default=9810, show_default=True, type=click.IntRange(0, 65535))
@click.option("--allow-changes", is_flag=True, help="Offer pause, resume, set and purge.")
def dashboard(host: str, port: int, allow_changes: bool) -> None:
    """Serve a web page that shows why tasks wait."""
    with needing("dashboard"):
        from governor.operate.dashboard import serve
    serve(_open(), host, port, allow_changes)
