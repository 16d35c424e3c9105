"""Writes and loads samples of stored state. A committed sample is never rewritten.

When the format changes, `python -m tests.stored.sample` adds one for the new version.
"""

import json
import tempfile
from pathlib import Path

from governor import Governor
from governor.store.store import FORMAT
from lab.fleet import Fleet
from lab.process import until
from lab.servers import Redis
from tests.support import await_waiting

HERE = Path(__file__).parent
APP = """
@app.task(bind=True)
def call(self, n, tenant):
    record(f"{n} {tenant} {self.request.headers}")
"""
SETTINGS = {"governor_policy_file": str(HERE / "policies.toml"), "accept_content": ["json", "msgpack"]}
# For each Redis type: how to read it as a flat list, and the command that writes that list
TYPES = {
    "string": (lambda client, key: [client.get(key)], "SET"),
    "hash": (lambda client, key: [part for pair in client.hgetall(key).items() for part in pair], "HSET"),
    "set": (lambda client, key: sorted(client.smembers(key)), "SADD"),
    "zset": (
        lambda client, key: [p for m, s in client.zrange(key, 0, -1, withscores=True) for p in (b"%d" % s, m)],
        "ZADD",
    ),
}


def load(path, client):
    sample = json.loads(path.read_text())
    for command in sample["commands"]:
        client.execute_command(*(word.encode("latin-1") for word in command))
    return sample["time"]


def write(folder):
    with Redis(folder) as redis, Fleet(folder, broker_url=redis.url, **SETTINGS) as fleet:
        fleet.define(APP)
        [worker], governor, client = fleet.start(1), Governor(fleet.app), redis.client
        governor.try_acquire("meters", {"n": 7})
        governor.pause("api")
        governor.set("api", "9/d", key="가")
        fleet.send("call", [(0, "가")], headers={"governor_refusals": [0, 3]})
        fleet.send("call", [(1, "가")], serializer="msgpack", compression="zlib")
        [revoked] = fleet.send("call", [(2, "가")])
        fleet.send("call", [(3, "b"), (4, "b")])
        await_waiting(fleet, 5)
        fleet.app.control.revoke(revoked.id)
        until(lambda: client.exists("{governor}:1:revoked"))
        worker.stop()
        commands = []
        for key in sorted(client.scan_iter("{governor}:*")):
            if client.pttl(key) == -1 or b":state:" in key:
                read, command = TYPES[client.type(key).decode()]
                commands.append([command, *(word.decode("latin-1") for word in [key, *read(client, key)])])
        lines = ",\n".join(map(json.dumps, commands))
        with (HERE / f"format-{FORMAT}.json").open("x") as file:
            file.write(f'{{"time": {client.time()[0] + 1}, "commands": [\n{lines}\n]}}\n')


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(scratch))
