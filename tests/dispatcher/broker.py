"""A broker with one queue. A channel loses its messages when it breaks; a lease outlasts its connection."""

from dataclasses import dataclass

from governor.fleet.events import DeliveryHistory, Disposal, Marks
from tests.dispatcher.ledger import Double, Task


@dataclass(eq=False)
class Message:
    task: Task
    marks: Marks | None = None
    eta: float = 0.0
    redelivered: bool = False
    history: DeliveryHistory | None = None
    delivery_count: int = 0


@dataclass(eq=False)
class Delivery:
    message: Message
    worker: str
    redelivered: bool
    delivery_count: int
    kept: bool = False
    in_line: bool = False
    renamed: bool = False
    begun: bool = False
    settled: bool = False


class Broker:
    def __init__(self, world, leases):
        self.world, self.leases = world, leases
        self.ready, self.out = [], {}

    def publish(self, message):
        self.ready.append(message)

    def deliver(self, worker):
        if message := next((message for message in self.ready if message.eta <= self.world.now), None):
            self.ready.remove(message)
            self.out[message] = Delivery(message, worker, message.redelivered, message.delivery_count)
        return self.out.get(message)

    def count(self, task):
        return sum(message.task is task for message in (*self.ready, *self.out))

    def is_valid(self, delivery):
        return self.out.get(delivery.message) is delivery

    def settle(self, delivery, how):
        """Returns whether it had any effect. Any of a leased message's deliveries can delete it, as on Redis."""
        message, final = delivery.message, how in (Disposal.ACKNOWLEDGE, Disposal.REJECT)
        if not (self.is_valid(delivery) or (self.leases and final and message in self.out)):
            return False
        if final:
            del self.out[message]
            delivery.settled = True
            task = message.task
            safe = task.begun or task.died or self.count(task) or task.name in self.world.parked()
            assert safe, f"the last copy of a task was acknowledged before it began: {task}"
        else:
            self._put_back(message)
        return True

    def take_back(self, deliveries, *, alive=False):
        """`alive` says that their worker goes on, unaware."""
        for delivery in [delivery for delivery in deliveries if self.is_valid(delivery)][::-1]:
            self.world.note("the broker takes back", delivery)
            if delivery.begun:
                delivery.message.task.doubles.append(Double.UNACKNOWLEDGED)
            elif alive and not delivery.in_line:
                delivery.message.task.doubles.append(Double.PREFETCHED)
            self._put_back(delivery.message)

    def held_by(self, worker):
        return [delivery for delivery in self.out.values() if delivery.worker == worker]

    def _put_back(self, message):
        message.task.doubles += [Double.TWIN] * self.out.pop(message).renamed
        message.redelivered = message.task.moved = True
        message.delivery_count += 1
        self.ready.insert(0, message)
