"""The way to the dispatcher, from any thread."""

from collections import deque

from governor.admit.alarm import Alarm
from governor.fleet.events import Event


class Mailbox:
    def __init__(self) -> None:
        self.events: deque[Event] = deque()
        self.alarm = Alarm()
        self.eager = False
        """The dispatcher wants to hear at once of a place that comes free."""
        self.gathering = False
        """It will soon look for arrivals anyway."""

    def post(self, event: Event, wake: bool = True) -> None:
        self.events.append(event)
        if wake:
            self.alarm.ring()
