"""The real scripts on a real Redis, with the time passed in."""

import uuid
from itertools import count
from operator import itemgetter

from governor import Policy
from governor.admit.grant import Grant
from governor.admit.places import arrival, level_of
from governor.model.demand import Demand
from governor.store.connection import Address
from governor.store.declarer import Declarer
from governor.store.overrides import Overrides
from governor.store.records import Ask, Finish, Offer, Outcome, Report, Ruling, Ticket
from governor.store.store import Store, nonce

S = 1_000_000
EPOCH = 1_800_000_000 * S  # a multiple of an hour
URGENT = level_of(0, [True])
_time = itemgetter(0)


class Bench:
    def __init__(self, redis, *limits, namespace=None, **options):
        self.now, self.redis = EPOCH, redis.client
        address = Address(nodes=(("127.0.0.1", redis.port),))
        self.store = Store(address, namespace or uuid.uuid4().hex, clock=lambda: self.now)
        self.overrides = Overrides(self.store, "api")
        self.deploy(Policy("api", *limits, **options))
        self.started, self.names, self._calls = [], {}, count(1)

    def deploy(self, *policies):
        self.policies = policies
        self.declarer = Declarer(self.store, "worker")
        self.declarer.declare(policies)

    def at(self, seconds):
        self.now = EPOCH + round(seconds * S)
        return self

    def demand(self, policies=None, **arguments):
        return Demand.of(policies or self.policies, arguments)

    def ask(self, lease="", policies=None, level="", **arguments):
        demand = self.demand(policies, **arguments)
        answer = self.store.gate(Ask(demand.text, nonce(), lease, demand.lane("qq") + level))
        self.grant = Grant(self.store, demand.text, answer)
        return answer

    def admitted(self, calls, **arguments):
        return sum(self.ask(**arguments).outcome is Ruling.OK for _ in range(calls))

    def park(self, name, queue="q", rank=0, policies=None, extra=None, keeper=None, level="", **arguments):
        """Puts a task in line; with a `keeper`, that worker keeps its message. Returns its standing and any verdict."""
        self.now += 100
        ticket = name.ljust(16, "_")
        self.names[ticket] = name
        demand, dest = self.demand(policies, **arguments), keeper or queue
        fields = arrival(
            demand, ticket=ticket, owner=nonce(), queue=queue, dest=dest, since=self.now, rank=rank, level=level
        )
        fields |= {"remember": 60} | (extra or {})
        message = b"" if keeper else name.encode()
        [joined] = self.store.sync(
            Report("intake", next(self._calls), arrivals=[fields], messages=[message], plan=False)
        ).joined
        return " ".join(joined).partition("\n")[0].strip()  # without an overflow's details

    def sync(self, queues=("q",), holder="worker", free=256, late=0, **report):
        fields = {"number": next(self._calls), "ends": 99, "beat": True, "may_reap": True} | report
        return self.store.sync(Report(holder, queues=queues, offer=Offer(free, late), **fields))

    def enter(self, turn, **how):
        ticket = Ticket(turn.ticket, turn.owner, parked=bool(turn.message), **how)
        return self.store.gate(Ask(turn.demand, nonce(), turn.owner, ticket=ticket))

    def finish(self, turns, outcome):
        rows = [Finish(ticket=t.ticket, owner=t.owner, outcome=outcome, demand=t.demand, lease=t.owner) for t in turns]
        self.store.sync(Report("intake", next(self._calls), finishes=rows, plan=False))

    def work(self, seconds, queues=("q",), free=256, on_start=None):
        """A prompt worker. Returns the names that started or ended, in order."""
        ends, done, pending, sync_at = self.now + seconds * S, [], [], self.now
        while self.now < ends:
            if self.now >= sync_at:
                reply = self.sync(queues, free=free)
                pending += [(round(turn.at * S), turn) for turn in reply.turns]
                sync_at = self.now + (1 if reply.more else S // 10)
            pending.sort(key=_time)
            while pending and pending[0][0] <= self.now:
                _, turn = pending.pop(0)
                answer = None if turn.verdict else self.enter(turn)
                if answer and answer.outcome is Ruling.WAIT and answer.wait < 50_000:
                    pending = sorted([*pending, (self.now + answer.wait, turn)], key=_time)
                    continue
                ended = not answer or answer.outcome is Ruling.OK
                if ended:
                    reason = turn.verdict.partition("\n")[0]
                    done.append(f"{turn.message.decode() or self.names[turn.ticket]} {reason}".strip())
                    self.started.append(self.now)
                    if on_start:
                        on_start(done[-1], Grant(self.store, turn.demand, answer))
                self.finish([turn], Outcome.ENDED if ended else Outcome.RETURNED)
            self.now = max(self.now, min([sync_at, *map(_time, pending[:1])]))
        self.finish([turn for _, turn in pending], Outcome.RETURNED)
        return done

    def stored(self):
        return {
            key.decode().removeprefix(self.store.prefix)
            for key in self.redis.scan_iter(self.store.prefix + "*", 10_000)
        }
