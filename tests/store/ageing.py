"""A bench whose states expire on the passed clock, and whose workers beat as time goes by."""

from governor import Policy
from tests.store.bench import Bench, S


class Ageing(Bench):
    def __init__(self, redis, *limits, **options):
        self.workers, self._ends = [], {}
        super().__init__(redis, *limits, **options)

    def deploy(self, *policies):
        """Starts a worker beside those that run."""
        super().deploy(*policies)
        self.workers.append((self.declarer, policies))

    def replace(self, *limits):
        """Stops every worker and starts one. Their definitions lapse 8 s later."""
        self.workers.clear()
        self.deploy(Policy("api", *limits))

    def sleep(self, seconds):
        """Workers beat every 2 s for a while. After that nothing can lapse, and one last beat will do."""
        ends = self.now + round(seconds * S)
        for moment in [*range(self.now + 2 * S, min(ends, self.now + 12 * S), 2 * S), max(self.now, ends - 1), ends]:
            self._age(moment)
            self._beat()
        return self

    def _beat(self):
        # A jump of the clock would make each worker look dead to the first that beats after it.
        for declarer, policies in self.workers:
            declarer._patient_until = float("inf") if self._jumped else 0
            declarer.declare(policies)

    def _age(self, moment):
        for key in self.redis.scan_iter(self.store.prefix + "state:*", 10_000):
            if (left := self.redis.pttl(key)) > 0:  # it has been saved since the last look
                self._ends[key] = self.now + left * 1000
                self.redis.persist(key)
            if self._ends[key] <= moment:
                self.redis.delete(key)
        self._jumped, self.now = moment > self.now + 4 * S, moment
