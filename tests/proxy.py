"""A proxy in front of a real Redis, through which a test sees each command and may change or lose its reply."""

import socket
import threading
from contextlib import suppress
from socketserver import StreamRequestHandler, ThreadingTCPServer


def read(stream):
    """One RESP value: its bytes, and what it says."""
    line = stream.readline()
    if not line:
        raise ConnectionError("closed")
    if width := {b"*": 1, b"%": 2}.get(line[:1]):
        parts = [read(stream) for _ in range(width * int(line[1:]))]
        return line + b"".join(raw for raw, _ in parts), [value for _, value in parts]
    if line.startswith(b"$") and int(line[1:]) >= 0:
        body = stream.read(int(line[1:]) + 2)
        return line + body, body[:-2]
    return line, line[1:-2]


class Proxy(ThreadingTCPServer):
    """`answer(command, forward)` returns the reply's bytes, or None to hang up. `forward()` gets Redis's own."""

    daemon_threads = True

    def __init__(self, port, answer):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target, self.answer, self.port = port, answer, self.server_address[1]
        self.url = f"redis://127.0.0.1:{self.port}/0"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.server.target)) as redis:
            replies = redis.makefile("rb")

            def forward():
                redis.sendall(raw)
                return read(replies)[0]

            while True:
                raw, command = read(self.rfile)
                if (reply := self.server.answer(command, forward)) is None:
                    return
                self.wfile.write(reply)
