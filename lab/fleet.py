"""Real workers, judged from outside by what their task bodies write down."""

import sys
import textwrap
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from celery import Celery

from lab.process import Process, until

ENVIRONMENT = {"C_FORCE_ROOT": "1", "PYTHONDONTWRITEBYTECODE": "1"}
PRELUDE = """
import os, time
from celery import Celery, signals

app = Celery("site")
app.conf.update({settings!r})
_records = os.open({records!r}, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
_skew = float(os.environ.get("CLOCK_SKEW", 0))

def record(n, kind="start"):
    os.write(_records, f"{{time.time() - _skew}} {{os.getpid()}} {{kind}} {{n}}\\n".encode())

signals.worker_ready.connect(lambda sender, **_: record(sender.hostname, "ready"), weak=False)
"""


class Record(NamedTuple):
    at: float
    pid: int
    kind: str
    n: str


def peak(times: Iterable[float], window: float) -> int:
    """The most of `times` inside any one window."""
    ordered = sorted(times)
    return max((bisect_left(ordered, at + window) - i for i, at in enumerate(ordered)), default=0)


class Fleet:
    """`define` writes an app whose tasks call `record`; `start` runs workers on it."""

    process = Process

    def __init__(self, folder: Path, app: Any = None, **settings: Any) -> None:
        self.folder = folder
        self.app: Any = app or Celery(set_as_current=False)
        self.app.main = "site"
        self.settings = {"broker_connection_retry_on_startup": True} | settings
        self.workers: list[Process] = []
        self._records = folder / "records"
        self._records.touch()
        self._read: list[Record] = []
        self._offset = 0

    def define(self, source: str, **settings: Any) -> None:
        """Workers that are already running keep the code that they started with."""
        self.settings |= settings
        self.app.conf.update(self.settings)
        prelude = PRELUDE.format(settings=self.settings, records=str(self._records))
        (self.folder / "tasks.py").write_text(prelude + textwrap.dedent(source))

    def launch(self, *options: str, env: dict[str, str] | None = None, python: Sequence[str] = ()) -> Process:
        name = f"w{len(self.workers)}@lab"
        quiet = ("--without-mingle", "--without-gossip", "--without-heartbeat")
        command = [*(python or [sys.executable]), "-m", "celery", "-A", "tasks", "worker", "-n", name, "-c", "2"]
        log = self.folder / f"{name}.log"
        self.workers.append(self.process([*command, *quiet, *options], log, ENVIRONMENT | (env or {})))
        return self.workers[-1]

    def start(self, count: int = 2, *options: str, **how: Any) -> list[Process]:
        started = {f"w{len(self.workers)}@lab": self.launch(*options, **how) for _ in range(count)}
        until(lambda: all(name in self.seen("ready") or not w.alive for name, w in started.items()), 60, "workers")
        if set(started) - set(self.seen("ready")):
            raise RuntimeError(f"a worker did not start:\n{self.log()}")
        return list(started.values())

    def task(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return self.app.signature(f"tasks.{name}", args, kwargs)

    def send(self, name: str, calls: Iterable[Any], **options: Any) -> list[Any]:
        """Each call is a tuple of arguments, or a lone one."""
        options.setdefault("ignore_result", True)
        with self.app.producer_or_acquire() as producer:
            return [
                self.app.send_task(
                    f"tasks.{name}", call if isinstance(call, tuple) else [call], producer=producer, **options
                )
                for call in calls
            ]

    def records(self, kind: str = "start") -> list[Record]:
        with self._records.open("rb") as file:
            file.seek(self._offset)
            *lines, _ = file.read().split(b"\n")
        for line in lines:
            at, pid, what, n = line.decode().split(" ", 3)
            self._read.append(Record(float(at), int(pid), what, n))
            self._offset += len(line) + 1
        return sorted(record for record in self._read if record.kind == kind)

    def seen(self, kind: str = "start") -> list[str]:
        return [record.n for record in self.records(kind)]

    def times(self, kind: str = "start") -> list[float]:
        return [record.at for record in self.records(kind)]

    def wait(self, count: int, kind: str = "start", seconds: float = 60) -> None:
        """Until `count` different tasks have recorded."""
        try:
            until(lambda: len(set(self.seen(kind))) >= count, seconds)
        except TimeoutError:
            raise TimeoutError(
                f"{len(set(self.seen(kind)))} of {count} {kind!r} records\n{self.log()[-4000:]}"
            ) from None

    def log(self) -> str:
        return "".join(worker.log() for worker in self.workers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self.workers:
            worker.kill()
        if listener := getattr(self.app.backend, "result_consumer", None):
            listener.cancel_for = lambda task_id: None  # else each discarded result redials a server that is gone
        self.app.close()
