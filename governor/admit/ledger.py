"""What one admitted call has paid, and what it truly cost."""

from governor.model.amounts import BILLION, MAX_COUNT, to_billionths, to_thousandths
from governor.model.demand import Demand, Entry
from governor.store.records import Answer
from governor.store.store import Store


class Ledger:
    """For one thread at a time. Amounts are integer billionths, so that sums are exact."""

    def __init__(self, store: Store, entries: list[Entry], answer: Answer) -> None:
        self._store, self._admitted = store, answer.time
        charged = [entry for entry in entries if entry.policy not in answer.uncharged]
        self._charges = [(entry, charge) for entry in charged for charge in entry.charges if charge.cost is not False]
        self._true = [to_billionths(charge.cost) for _, charge in self._charges]
        self._paid = [[(answer.time, cost)] for cost in self._true]
        """For each limit, the time and amount of each charge that still stands."""
        self._changed = False

    def note(self, costs: dict[str, int], adding: bool) -> None:
        """Takes totals, or additions to them, by the limits' stored names."""
        self._changed = True
        for n, (_, charge) in enumerate(self._charges):
            if charge.limit in costs:
                self._true[n] = min(costs[charge.limit] + adding * self._true[n], MAX_COUNT * BILLION)

    def pay(self) -> None:
        """Tells Redis of the differences. Each refund names the charge that it undoes, so that it cannot mint.

        If a reply is lost, a refund counts as made and a further charge as not made: both err on the safe side.
        """
        if not self._changed:
            return
        self._changed = False
        changes: dict[int, list[Entry]] = {}  # by the time of the charge
        more = []
        for (entry, charge), true, paid in zip(self._charges, self._true, self._paid, strict=True):
            difference = true - sum(amount for _, amount in paid)
            if difference > 0:
                more.append((paid, difference))
            for at, amount in [(self._admitted, difference)] if difference > 0 else _take_back(paid, -difference):
                change = charge._replace(cost=to_thousandths(amount))
                changes.setdefault(at, []).append(entry._replace(charges=[change]))
        for at, entries in changes.items():
            now = self._store.settle(Demand(entries).text, at)
            for paid, amount in more if at == self._admitted else ():
                paid.append((now, amount))


def _take_back(paid: list[tuple[int, int]], amount: int) -> list[tuple[int, int]]:
    """Removes an amount from the latest charges. Returns the time of each, and the change to it."""
    refunds = []
    while amount:
        at, had = paid.pop()
        if had > amount:
            paid.append((at, had - amount))
        refunds.append((at, -min(had, amount)))
        amount -= min(had, amount)
    return refunds
