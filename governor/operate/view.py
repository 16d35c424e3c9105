"""`status` and progress for a terminal. Users' text goes in as `Text`, so it is never taken for markup."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from decimal import Decimal

import click
from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from governor.errors import Outage
from governor.operate.results import Found, Hold, KeyCount, LimitStatus, Override, Page, PolicyStatus, Selection

Policies = list[PolicyStatus]
_HOLDS = {"pause": "paused", "retry_after": "held by RetryAfter", "purge": "purged on arrival"}
_BARS = " ▁▂▃▄▅▆▇█"


def show(read: Callable[[], Policies]) -> None:
    Console().print(render(read()))


def watch(read: Callable[[], Policies]) -> None:
    with Live(render(read(), history=True), auto_refresh=False) as live, suppress(KeyboardInterrupt):
        for _ in ticks(True):
            try:
                live.update(render(read(), history=True), refresh=True)
            except Outage as error:
                live.update(Text(str(error), "red"), refresh=True)


def ticks(repeat: bool) -> Iterator[None]:
    yield
    while repeat:
        time.sleep(1)
        yield


@contextmanager
def progress(what: str, total: int | None) -> Iterator[Callable[[int], None]]:
    columns = (what, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(what, total=total)
        yield lambda done: bar.update(task, completed=done)


def render(policies: Policies, *, history: bool = False) -> RenderableType:
    if not policies:
        return Text("No policies.")
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("Policy", overflow="fold", style="bold", max_width=24)
    table.add_column("Limits", overflow="fold")
    for heading in ("Now", "Running", "Waiting", "Oldest", "Drain"):
        table.add_column(heading, justify="right", no_wrap=True)
    notes = Table.grid(padding=(0, 2))
    notes.add_column(overflow="fold", style="bold", max_width=24)
    notes.add_column(overflow="fold")
    for policy in policies:
        waiting, name = policy["waiting"], _text(" ".join(filter(None, [policy["name"], policy["key"]])))
        table.add_row(
            name,
            Text("\n").join(_limit(limit, policy["binding"]) for limit in policy["limits"]),
            _per_time(policy["rate"]),
            f"{policy['running']:,}",
            Text(f"{waiting:,}", "yellow" if waiting else ""),
            _span(policy["oldest_wait"]) if waiting else "-",
            _span(policy["time_to_drain"]) if waiting else "-",
        )
        if lines := list(_notes(policy, history)):
            notes.add_row(name, Text("\n").join(lines))
    return Group(table, Text(), notes) if notes.row_count else table


def _limit(limit: LimitStatus, binding: str | None) -> Text:
    binds = limit["name"] == binding
    return _text(f"{limit['in_force']} {limit['name']}{' ◀' * binds}", "yellow" if binds else "")


def _notes(policy: PolicyStatus, history: bool) -> Iterator[Text]:
    if policy["state_lost"] is not None:
        yield Text(f"Redis lost its state {_span(policy['state_lost'])} ago; `resume` frees the budget", "red")
    for hold in policy["holds"][:5]:
        yield _text(f"{_whose(hold)}{_HOLDS[hold['kind']]} {format_hold_end(hold)}", "red")
    if policy["binding"] not in (None, "hold"):
        yield _text(f"waiting for the limit {policy['binding']!r}", "yellow")
    for limit in policy["limits"]:
        if limit["used"] is not None:
            yield _text(f"{limit['name']}: {_usage(limit)}")
        if limit["learned"]:
            yield _text(f"{limit['name']}: learned {limit['learned']}, configured as {limit['in_force']}", "cyan")
        if limit["also"] and not limit["override"]:
            yield _text(f"other live processes have {limit['name']!r} as {', '.join(limit['also'])}; all hold", "cyan")
    declared = {limit["name"]: limit["rate"] for limit in policy["limits"]}
    for override in policy["overrides"][:5]:
        was = f", defined as {declared[override['limit']]}" if override["limit"] in declared else ""
        yield _text(f"{_whose(override)}override {override['rate']} on {override['limit']!r}{was}", "cyan")
    if hidden := len(policy["holds"][5:]) + len(policy["overrides"][5:]):
        yield Text(f"{hidden} more holds and overrides; see --json")
    if keys := policy["busiest_keys"]:
        yield _text(f"busiest keys: {listed(keys)}")
    if policy["in_broker"] != 0:
        count = policy["in_broker"]
        yield Text("the broker does not answer" if count is None else f"{count:,} more in the broker", "yellow")
    if policy["unseen"]:
        yield _text(unseen(policy), "yellow")
    if policy["shadow"]:
        yield Text(f"shadow: {policy['would_have_waited']:,} of {policy['admitted']:,} would have waited")
    if policy["waiting"] and not policy["in_use"]:
        yield Text("no live worker has this policy", "red")
    if history:
        counts = policy["history"][-40:]
        bars = "".join(_BARS[-(-8 * count // max(*counts, 1))] for count in counts)
        yield Text.assemble(("▕", "dim"), (bars, "green"), ("▏", "dim"), f"peak {max(counts):,}/s")


def format_hold_end(hold: Hold) -> str:
    return "until resumed" if hold["seconds"] is None else f"for {_span(hold['seconds'])} more"


def format_count(count: float) -> str:
    return f"{count:,.0f}" if count >= 100 else f"{Decimal(f'{count:.3g}'):f}"


def _usage(limit: LimitStatus) -> str:
    words = [f"{format_count(limit['used'] or 0)} used"]
    if limit["remaining"] is not None:
        words.append(f"{format_count(limit['remaining'])} remaining")
    if limit["resets_in"]:
        words.append(f"resets in {_span(max(1, limit['resets_in']))}")
    return ", ".join(words)


def found(task: Found) -> None:
    causes = {"pause": "a pause", "retry_after": "a RetryAfter", "workers": "no worker has a place for it"}
    cause = causes.get(task.blocked_by or "", f"the limit {task.blocked_by!r}")
    rows = {
        "Task": task.task and f"{task.task}, in the queue {task.queue!r}",
        "Policies": ", ".join(task.policies),
        "Key": task.key,
        "State": f"{task.state} ({task.custody}), after {_span(task.waited)}",
        "Ahead": task.blocked_by and f"{task.ahead:,}",
        "Blocked by": task.blocked_by and cause + (f" of {task.blocking_policy!r}" if task.blocking_policy else ""),
        "Starts": "unknown" if task.eta is None else f"in about {_span(task.eta)}",
    }
    for name, value in rows.items():
        if value:
            click.echo(f"{name:<12}{printable(value)}")


def page(tasks: Page) -> None:
    """In plain columns, so that an id is never folded or cut."""
    rows = [["ID", "TASK", "QUEUE", "KEY", "WAITED"]]
    for one in tasks:
        cells = (one.id or f"({one.custody})", one.task or "-", one.queue or "-", one.key or "-", _span(one.waited))
        rows.append([printable(cell) for cell in cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def selection(chosen: Selection, scope: str) -> None:
    if chosen.count:
        click.echo(f"Found {counted(chosen.count, 'task')} waiting under {scope}.")
    else:
        click.echo(f"No waiting task matched under {scope}.")
    if keys := chosen.busiest_keys:
        others = chosen.count - sum(key["waiting"] for key in keys)
        click.echo(f"Keys: {listed(keys)}{f', and others ({others:,})' if others > 0 and len(keys) == 5 else ''}")
    if chosen.unreadable:
        click.echo(
            f"Left out {counted(chosen.unreadable, 'task')} whose arguments could not be read: the content type is "
            "not in accept_content, the task is unknown here, or the worker that keeps it did not answer."
        )


def rest(noun: str, keys: list[str | None]) -> None:
    """What a command has left, since each key's own needs its `--key`."""
    if whose := list(dict.fromkeys(key or "the whole policy" for key in keys)):
        more = f" and {len(whose) - 5:,} more" if len(whose) > 5 else ""
        click.echo(f"Still in force: {counted(len(keys), noun)}, for {printable('; '.join(whose[:5]))}{more}.")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(keys: list[KeyCount]) -> str:
    return printable(", ".join(f"{key['key']} ({key['waiting']:,})" for key in keys))


def printable(words: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in words)


def unseen(policy: PolicyStatus) -> str:
    queues = ", ".join(map(repr, policy["unseen"]))
    return f"more tasks may wait in the broker, where no worker has seen them{queues and f', in {queues}'}"


def _whose(item: Hold | Override) -> str:
    return "" if item["key"] is None else f"key {item['key']}: "


def _text(words: str, style: str = "") -> Text:
    return Text(printable(words), style)


def _per_time(rate: float) -> str:
    return f"{rate * 60:.0f}/m" if 0 < rate < 1 else f"{rate:,.0f}/s" if rate >= 10 else f"{rate:.2g}/s"


def _span(seconds: float | None) -> str:
    if seconds is None:
        return "?"
    for length, unit in ((86_400, "d"), (3600, "h"), (60, "m")):
        if seconds >= 1.5 * length:
            return f"{seconds / length:.1f}{unit}"
    return f"{seconds:.0f}s"
