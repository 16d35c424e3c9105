"""A worker's way to Redis, on which a call may never run, lose its reply, or run late."""

from contextlib import suppress

from governor.errors import Outage, StoreError
from governor.store.connection import NoReply

FAULTS = ["refused", "swallowed", "unanswered", "late"]


class Link:
    def __init__(self, worker):
        self.worker, self.world = worker, worker.world
        self.delays = [0, 0.1, 1, 6, 12]
        self.mend()

    def mend(self):
        self.spoil([], [], 0, 0)

    def spoil(self, faults, scripts, share, seconds):
        self._faults, self._scripts, self._share, self._until = faults, scripts, share, self.world.now + seconds

    def call(self, script, run):
        world = self.world
        if world.now >= self._until or script not in self._scripts or world.random.random() >= self._share:
            return run()
        fault = world.random.choice(self._faults)
        world.note(self.worker, script, fault)
        if fault == "unanswered":
            _unheard(run)
        elif fault == "late":
            world.later(world.random.choice(self.delays), lambda: _unheard(run))
        raise (Outage if fault == "refused" else NoReply)(fault)


def _unheard(run):
    with suppress(Outage):
        try:
            run()
        except StoreError as error:
            if "overtaken" not in str(error):
                raise
