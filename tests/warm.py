"""Runs `celery` in a fork of a process that has already imported it, which is most of what a worker costs a test.

A green pool, or an interpreter or environment of its own, must act before those imports, so such a one starts cold.
"""

import gc
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
from contextlib import suppress

from governor.store.scripts import script
from lab.fleet import ENVIRONMENT, Fleet
from lab.process import Process, until

LIBRARIES = """
celery.bin.celery celery.apps.worker celery.backends.redis celery.concurrency.prefork celery.worker.components
celery.worker.consumer celery.worker.strategy kombu.transport.pyamqp kombu.transport.redis kombu.transport.SQS
governor.admit.awaiting governor.admit.caller governor.model.policy_file governor.store.declarer
"""
# Only the layers that know nothing of Celery are preloaded, so a worker still installs the limiter by itself.
for _name in ("ask", "declare", "enter", "is_subscribed", "purges", "revoke", "status", "sync"):
    script(_name)
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([*LIBRARIES.split(), __name__])


def _become_celery(arguments, folder, env, streams):
    gc.freeze()  # or each collection would copy all that was imported
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    for number, path in enumerate(streams):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT if number else os.O_RDONLY), number)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.argv, sys.dont_write_bytecode = ["celery", *arguments], True
    sys.path.insert(0, str(folder))
    runpy.run_module("celery", run_name="__main__", alter_sys=True)


class Fork:
    """As much of `Popen` as the tests use. `streams` are the paths of its input, output and errors."""

    def __init__(self, arguments, folder, env, streams):
        details = (arguments, folder, os.environ | env, streams)
        self._child = _context.Process(target=_become_celery, args=details, name="MainProcess")
        self._child.start()
        self.pid = self._child.pid
        with suppress(ProcessLookupError):
            until(lambda: os.getpgid(self.pid) == self.pid, what="a process group of its own")

    def poll(self):
        return self._child.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        self._child.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("celery", timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)


class Worker(Process):
    def spawn(self):
        is_green = any("gevent" in word or "eventlet" in word for word in self.command)
        if is_green or self.env != ENVIRONMENT or self.command[:3] != [sys.executable, "-m", "celery"]:
            return super().spawn()
        self.log_file.touch()
        return Fork(self.command[3:], self.log_file.parent, self.env, [os.devnull, self.log_file, self.log_file])


class WarmFleet(Fleet):
    process = Worker


def run(arguments, folder, env, text):
    """Like `subprocess.run`, with `text` for its input."""
    streams = [folder / name for name in ("stdin", "stdout", "stderr")]
    for stream, content in zip(streams, (text, "", ""), strict=True):
        stream.write_text(content)
    command = Fork(arguments, folder, env, streams)
    try:
        return subprocess.CompletedProcess(arguments, command.wait(60), *(path.read_text() for path in streams[1:]))
    finally:
        command.send_signal(signal.SIGKILL)
