"""A child process with its own process group and log file."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Self

_ports = count(os.getpid() * 997)


def free_port(*offsets: int) -> int:
    """From below the range of outgoing connections, so that none takes it while its server restarts.

    The ports at `offsets` from it are free and in that range too.
    """
    while True:
        port = 12_000 + next(_ports) % (20_000 - max(offsets, default=0))
        with suppress(OSError):
            for offset in (0, *offsets):
                with socket.socket() as probe:
                    probe.bind(("127.0.0.1", port + offset))
            return port


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def until[T](condition: Callable[[], T | None], seconds: float = 30, what: str = "") -> T:
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds:g} s for {what or 'a condition'}")
        time.sleep(0.03)
    return result


class Process:
    def __init__(self, command: Sequence[str], log: Path, env: Mapping[str, str] | None = None) -> None:
        self.command, self.log_file, self.env = list(command), log, dict(env or {})
        self.launch()

    def launch(self) -> None:
        self.popen, self._killed = self.spawn(), False

    def spawn(self) -> subprocess.Popen[bytes]:
        with self.log_file.open("ab") as log:
            return subprocess.Popen(
                self.command,
                cwd=self.log_file.parent,
                env=os.environ | self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @property
    def alive(self) -> bool:
        return self.popen.poll() is None

    def log(self) -> str:
        return self.log_file.read_text(errors="replace")

    def signal_all(self, number: int) -> None:
        if not self._killed:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.popen.pid, number)

    def stop(self, number: int = signal.SIGTERM) -> None:
        """Asks the main process to end, and waits."""
        self.popen.send_signal(number)
        self.popen.wait(60)
        self.kill()

    def kill(self) -> None:
        self.signal_all(signal.SIGKILL)
        self._killed = True
        self.popen.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()


class Server(Process):
    """A process that is up once it listens on `port`. One that does not get so far is not left running."""

    port: int
    patience: float = 120

    def launch(self) -> None:
        super().launch()
        name = type(self).__name__
        try:
            until(lambda: listens(self.port) or not self.alive, self.patience, f"{name} to start")
            if not self.alive:
                sys.exit(f"{name} did not start:\n{self.log()}")
        except BaseException:
            self.kill()
            raise
