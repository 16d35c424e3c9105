"""Workers, a broker and a real Redis on one passed clock, interleaved by a seeded scheduler."""

import math
import random
from contextlib import ExitStack, suppress
from itertools import count
from types import SimpleNamespace
from unittest.mock import patch

from governor import Concurrency, LeakyBucket, Policy
from governor.errors import Outage
from governor.fleet import events as e
from governor.fleet.job import Custody, Route
from governor.model.demand import Demand
from governor.store.connection import Address
from governor.store.declarer import Declarer
from governor.store.overrides import Overrides
from governor.store.records import Finish, Outcome, Report
from governor.store.store import Store
from tests.dispatcher.broker import Broker, Message
from tests.dispatcher.ledger import Double, Task
from tests.dispatcher.worker import SCOPE, Worker
from tests.store.bench import EPOCH, S

SLOTS = 2
SILENT = 12.0  # a lease of 15 s, less the beat by which its last renewal may precede the silence
LASTING = (
    "controls",
    "clock",
    "policies",
    "vouched",
    "holders",
    "policy:",
    "holds:",
    "workers:",
    "takers:",
    "late:",
    "stamps",
)

# Expires keys by the passed clock, by moving each new TTL far ahead with its deadline in it. Returns the bells rung.
AGE = """
local FAR, was, now, rung = 4e12, tonumber(ARGV[1]), tonumber(ARGV[2]), {}
local time = redis.call('TIME')
for _, key in ipairs(redis.call('KEYS', '*')) do
  local left = redis.call('PTTL', key)
  if key:find(':bell:') then
    rung[#rung + 1] = key:match(':bell:(.*)')
    redis.call('DEL', key)
  elseif left > 1e11 then
    if math.floor((time[1] * 1000 + left - FAR) / 1e4 + 0.5) <= now then redis.call('DEL', key) end
  elseif left >= 0 then
    redis.call('PEXPIREAT', key, string.format('%d', FAR + (was + math.ceil(left / 1000)) * 1e4))
  end
end
return rung
"""
# The messages that the line would still start if every worker died now.
PARKED = """
local names, tickets = {}, redis.call('HGETALL', KEYS[1] .. 'tickets')
for i = 1, #tickets, 2 do
  local fields = cmsgpack.unpack(tickets[i + 1])
  if fields[9] and fields[6]:sub(1, 1) ~= '~' and (fields[1] ~= 'running' or fields[11] or ARGV[1] == '1') then
    names[#names + 1] = redis.call('HGET', KEYS[1] .. 'messages', tickets[i])
  end
end
return names
"""


class World:
    def __init__(
        self,
        redis,
        *,
        seed=0,
        workers=2,
        parks=False,
        leases=False,
        counts_deliveries=False,
        allow=False,
        hop=math.inf,
        publishes=("confirmed",),
    ):
        self.redis, self.random, self.now = redis.client, random.Random(seed), EPOCH / S
        self.allow, self.hop, self.publishes = allow, hop, publishes
        self.route, self.broker = Route("q", parks, resets_delivery_count=counts_deliveries), Broker(self, leases)
        self.tasks, self.log, self._later, self._ids, self._arrived = {}, [], [], count(), 0
        self.latest, self.doubt = None, 1.0  # the share of tasks that go to the line before the gate
        self._patches = ExitStack()
        self._patches.enter_context(patch("governor.admit.admission.time", SimpleNamespace(monotonic=lambda: self.now)))
        self.limit_memory(None)
        self.redis.flushdb()
        self.store = Store(Address(nodes=(("127.0.0.1", redis.port),)), "model", clock=lambda: round(self.now * S))
        self.policy = Policy("api", LeakyBucket("5/s"), Concurrency(SLOTS), on_outage="allow" if allow else "defer")
        self.demand, self._declarer = Demand.of([self.policy], {}), Declarer(self.store, "worker")
        self.overrides = Overrides(self.store, "api")
        self._age, self._parked = self.redis.register_script(AGE), self.redis.register_script(PARKED)
        self.declare()
        self.workers = [Worker(self, f"w{self.new_id()}") for _ in range(workers)]
        self._moments, self._pace = self._schedule(), 0.02

    def close(self):
        self._patches.close()

    def new_id(self):
        return f"{next(self._ids):03}"

    def arrival(self):
        self._arrived = max(round(self.now * S), self._arrived + 100)
        return self._arrived

    def note(self, *what):
        self.latest = what[0]
        self.log.append((self.now - EPOCH / S, what))

    def story(self):
        return "\n".join(f"{at:7.3f} {' '.join(map(str, what))}" for at, what in self.log)

    def declare(self):
        self._declarer.declare([self.policy])

    def parked(self, *, running=True):
        return [name.decode() for name in self._parked([self.store.prefix], [int(running)])]

    def is_leased(self, lease):
        return any((self.redis.zscore(key, lease) or 0) > self.now * S for key in self.redis.keys("*:slots:*"))

    # Time

    def later(self, seconds, call):
        self._later.append((self.now + seconds, call))

    def sleep(self, seconds):
        until = self.now + seconds
        yield
        while self.now < until:
            yield

    def step(self, happenings):
        """Stops just after the last, such as between a body's start and its acknowledgement."""
        count, ends, self._pace = len(self.log) + happenings, self.now + 0.7, self.random.choice([0.01, 0.05, 0.1])
        while len(self.log) < count and self.now < ends:
            next(self._moments)

    def run(self, seconds, until=lambda: False):
        """Returns whether `until` came true."""
        ends, self._pace = self.now + seconds, 0.05 if seconds < 2 else 0.2
        while self.now < ends:
            if next(self._moments) and until():
                return True
        return False

    def _schedule(self):
        while True:
            for _ in range(2):
                actors = [(worker, steps) for worker in self.workers for steps in worker.actors()]
                for worker, steps in self.random.sample(actors, len(actors)):
                    if not worker.dead and self.random.random() < 0.9:
                        next(steps, None)
                        yield False
            self._check()
            self._advance()
            yield True

    def _advance(self):
        was, self.now = self.now, self.now + self._pace
        rung = self._age([], [math.ceil(was - EPOCH / S), math.floor(self.now - EPOCH / S)])
        for worker in self.workers:
            if worker.name.encode() in rung:
                worker.mailbox.append(e.Rung())
            if self.now > worker.heard_at + SILENT:
                worker.fall_silent()
        due = [entry for entry in self._later if entry[0] <= self.now]
        self._later = [entry for entry in self._later if entry[0] > self.now]
        for _, call in due:
            call()

    # What befalls it

    def send(self, task=None, **traits):
        task = task or Task(f"t{len(self.tasks)}", **traits)
        self.tasks[task.name] = task
        task.sent += 1
        self.broker.publish(Message(task))
        return task

    def bury(self, worker):
        """Another takes its place."""
        self.note(worker, "is dead")
        worker.dead = True
        worker.fall_silent()
        for attempt in worker.attempts.values():
            attempt.task.cut_short += attempt.must_finish
        self.broker.take_back(self.broker.held_by(worker.name))
        # A task in memory has been acknowledged, and a copy whose publishing was not confirmed cannot be counted on.
        jobs = worker.dispatcher.jobs.by_id.values()
        unsaved = [job.work.task_id for job in jobs if job.work and job.custody is Custody.MEMORY]
        for task in self.tasks.values():
            if worker.name in task.admitted_by:
                elsewhere = self.broker.count(task) or task.name in self.parked(running=False)
                task.died += task.sent > 1 or task.name in unsaved or not elsewhere
        self.workers[self.workers.index(worker)] = Worker(self, f"w{self.new_id()}")

    def forget(self):
        self.note("Redis loses its state")
        self.redis.flushdb()
        for task in self.tasks.values():
            task.doubles += [Double.AMNESIA] * (task.lent + task.moved)
        for worker in self.workers:
            worker.fall_silent()

    def limit_memory(self, how):
        most = {None: 0, "full": 1}.get(how)
        self.redis.config_set(
            "maxmemory", int(self.redis.info("memory")["used_memory"] * 1.1) if most is None else most
        )

    def purge(self):
        for _, turns in self.store.recall("api", "", [SCOPE], "purged api"):
            for turn in turns:
                self.tasks[turn.message.decode()].end()
                self.tasks[turn.message.decode()].begun = True
            rows = [Finish(ticket=turn.ticket, owner=turn.owner, outcome=Outcome.ENDED) for turn in turns]
            self.store.sync(Report(f"operator{self.new_id()}", 1, finishes=rows, plan=False))

    def pause(self, seconds):
        with suppress(Outage):
            self.overrides.pause(None, seconds)

    # What must hold

    def _check(self):
        for task in self.tasks.values():
            task.check()
        holding = [a.lease for worker in self.workers for a in worker.attempts.values() if a.running and a.has_slot]
        assert len(holding) <= SLOTS, f"more bodies run than there are slots: {holding}"

    def heal(self):
        self.limit_memory(None)
        for worker in self.workers:
            worker.link.mend()
            worker.stalls, worker.pool, worker.publishes, worker.consuming = {}, "open", ["confirmed"], True
            if worker.cut:
                worker.disconnect()
            if not worker.closing:
                worker.connect()

    def settle(self):
        """The faults stop, and everything must come to rest."""
        self.note("the faults stop")
        self.heal()
        seconds = 60 + sum(task.seconds * task.sent * (2 + len(task.plot)) for task in self.tasks.values())
        assert self.run(seconds, lambda: not any(self._leftovers())), f"left over: {list(self._leftovers())}"

    def _leftovers(self):
        yield from (task for task in self.tasks.values() if not task.is_over)
        yield from (*self.broker.ready, *self.broker.out, *self._later)
        for worker in self.workers:
            yield from (*worker.dispatcher.jobs.by_id.values(), *worker.deliveries.values(), *worker.attempts)
            yield from (f"the lease {lease}" for lease in worker.unfreed)
        for key in self.redis.keys("*"):
            if not key.decode().removeprefix(self.store.prefix).startswith(LASTING) and self.redis.ttl(key) == -1:
                yield key
