"""Drives steps by blocking calls and sleeps."""

import time
from queue import Empty, Queue

from governor.admit.steps import Errand, Listen, News, Sleep, Steps, Visit
from governor.admit.waiters import waiters_of
from governor.errors import StoreError
from governor.store.records import Ask
from governor.store.store import Store


def drive[T](steps: Steps[T], store: Store) -> T:
    try:
        step = next(steps)
        while True:
            try:
                result = store.gate(step) if isinstance(step, Ask) else _take(step, store)
            except StoreError as error:
                step = steps.throw(error)
            else:
                step = steps.send(result)
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]


def _take(step: Sleep | Errand | Visit | Listen, store: Store) -> object:
    if isinstance(step, Visit):
        with waiters_of(store).asking:
            return drive(step.steps, store)
    if isinstance(step, Errand):
        return step.work()
    if isinstance(step, Sleep):
        time.sleep(max(0, step.seconds))
        return None
    news = Queue[News]()
    step.join(news.put)
    try:
        return news.get(timeout=step.seconds)
    except Empty:
        return None
