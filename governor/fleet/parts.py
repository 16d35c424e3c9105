"""A worker's parts: how they are put together, and what they do as the worker starts, reconnects and stops."""

import gc
import logging
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from celery.exceptions import WorkerShutdown
from kombu.common import ignore_errors

from governor.admit.alarm import listen
from governor.app import bulk, private, transports
from governor.app.brokers import create_adapter
from governor.app.brokers.scopes import BrokerScopes
from governor.app.catalog import Catalog
from governor.app.settings import switch
from governor.errors import ConfigurationError
from governor.fleet import events as e
from governor.fleet.chords import Chords
from governor.fleet.control import Control
from governor.fleet.courier import Courier
from governor.fleet.deliveries import Deliveries
from governor.fleet.describe import Describer
from governor.fleet.dispatcher import Dispatcher
from governor.fleet.fifo import Groups
from governor.fleet.flow import Flow
from governor.fleet.health import Health
from governor.fleet.intake import Intake
from governor.fleet.job import BrokerProfile
from governor.fleet.loop import Loop
from governor.fleet.mailbox import Mailbox
from governor.fleet.release import Release
from governor.fleet.runner import Runner
from governor.store.server import Server, parking
from governor.store.store import Store, nonce
from governor.threads import start_thread

LAST_WORDS = 10.0  # seconds that a worker spends, at its end, on saving what only it has
logger = logging.getLogger("governor")


class Parts:
    def __init__(self, consumer: Any, catalog: Catalog, store: Store) -> None:
        self._consumer, self._catalog, self._store, self._holder = consumer, catalog, store, nonce()
        app, health = consumer.app, Health()
        self._park = switch(app, "park")
        self.broker = broker = create_adapter(app)
        self._scopes = scopes = BrokerScopes(app, broker, store)
        self._loop, self._mailbox = loop, mailbox = Loop(consumer), Mailbox()
        self._chords = Chords(app, store)
        self._describer = describer = Describer(app, store, broker, scopes, self._chords, self._holder)
        self._flow = flow = Flow(consumer, broker, loop, lambda: runner.count_resumed())
        self._courier = courier = Courier(broker, health, mailbox.post)
        # Three ways lead back to intake: from Celery, from the gate, and from the front of a FIFO group.
        to_pool = private.intercept_requests(consumer, lambda request: intake.receive(request))
        groups = Groups(lambda job, request: intake.route_in_group(job, request))
        runner: Runner = Runner(
            consumer,
            lambda request: None if self._draining else to_pool(request),  # a closed pool would swallow it
            lambda *sent_back: intake.defer(*sent_back),
            loop,
            mailbox,
            describer,
            groups,
            store.clock,
        )
        self._deliveries = deliveries = Deliveries(consumer, broker, loop, flow, courier, groups, mailbox.post)
        intake: Intake = Intake(
            consumer,
            to_pool,
            catalog,
            store,
            broker,
            describer,
            deliveries,
            flow,
            groups,
            runner,
            loop,
            mailbox,
            health,
        )
        self._runner, self._express, self._intercept_rejection = runner, intake.express, intake.intercept_rejection
        profile = BrokerProfile(lambda: scopes.scope, scopes.get_destinations, broker.dead_letters)
        dispatcher = Dispatcher(self._holder, profile, nonce)
        self._release = Release(
            consumer, catalog, store, dispatcher, mailbox, loop, intake, runner, deliveries, flow, courier, health
        )
        Control(app, catalog, store, scopes, loop, self._release)
        private.on_soft_shutdown(consumer, self._halt)
        self._stopped, self._closed = threading.Event(), threading.Event()
        self._served: set[str] = set()
        self._draining = False

    def start(self) -> None:
        self._describer.parking = parking(self._park, self.broker.is_limiter, Server.of(self._store))
        fault = self.broker.get_fault(self._describer.parking)
        if fault and self._catalog.policies():
            raise ConfigurationError(fault)
        self.broker.attach_consumer(self._consumer)
        self._scopes.resolve_identity(self._get_queue_names(), is_parking=self._describer.parking)
        self._release.liveness_timeout = 0 if self._runner.has_processes else self._describer.redelivery_timeout
        self._release.declare()
        private.on_flush(self._consumer, self._runner.abandon)
        private.pass_over_retiring(self._consumer)
        if self._catalog.policies():
            self._store.load_gate()
        if self._runner.has_processes and self._catalog.policies():
            # Celery collects garbage before each fork, which delays turns by 0.1 s unless it skips what is here.
            gc.collect()
            gc.freeze()
        self._releasing = self._spawn("release", self._release.serve, self._stopped)
        self._spawn("courier", self._courier.serve, self._closed)
        rung = partial(self._mailbox.post, e.Rung())
        self._spawn("bell", listen, self._store, self._holder, rung, lambda: not self._stopped.is_set())
        self._spawn("chords", self._chords.keep_alive)

    def connect(self) -> None:
        private.disable_restore_after_collect(self._consumer.connection)
        consumer = self._consumer
        self._guard_strategies()
        if self._served:
            self.broker.attach_consumer(consumer)
            self._scopes.restore_identity()
        cancel = consumer.task_consumer.cancel_by_queue

        def cancel_by_queue(queue: Any) -> None:
            cancel(queue)
            self._note_queues()

        consumer.task_consumer.cancel_by_queue = cancel_by_queue
        transports.label_queues(consumer.task_consumer, self._note_queues, self._intercept_rejection)
        bulk.read_in_batches(consumer.task_consumer, self._flow.latest, private.watch_pool(consumer))
        with self._loop.lock:
            self._queues: frozenset[str] | None = None
            self._deliveries.connect()
            self._flow.open()
        self._loop.attach()
        self._loop.run()
        self._release.halted = False
        self._note_queues()
        self.broker.renew_declarations(consumer)

    def disconnect(self) -> None:
        self._halt()
        self._loop.detach()
        with self._loop.lock:
            self._mailbox.post(e.Disconnected(self._deliveries.disconnect()))
            self._hand_back_prefetched()

    def drain(self) -> None:
        """The pool may take long to finish, so every waiting message goes back to the broker now."""
        if self._draining:
            return
        self._draining = True
        self._halt()
        if tasks := self._consumer.task_consumer:
            ignore_errors(self._consumer, tasks.cancel)
            ignore_errors(self._consumer, transports.finish_reading, tasks.channel)
        self._loop.detach()
        self._mailbox.post(e.Closing())
        self._loop.call(self._hand_back_prefetched)

    def close(self) -> None:
        """After the pool has stopped."""
        self._stopped.set()
        self._mailbox.alarm.ring()
        self._releasing.join()  # Redis's socket timeout bounds this; two threads must never share the dispatcher
        self._loop.run()
        self._runner.abandon()
        self._loop.call(self._deliveries.release_unsettled)
        if lost := self._release.finish(LAST_WORDS):
            logger.critical("%d deferred tasks are lost: neither Redis nor the broker would take them.", lost)
        self._closed.set()
        try:
            self._leave_reminders()
        except Exception as error:
            logger.warning("Queues with parked tasks may look empty to an autoscaler: %s", error)
        self.broker.close()

    def _halt(self) -> None:
        with self._loop.lock:
            self._flow.close()
        self._release.halted = True
        self._mailbox.alarm.ring()

    def _get_queue_names(self) -> frozenset[str]:
        return frozenset(queue.name for queue in self._consumer.task_consumer.queues)

    def _note_queues(self) -> None:
        if (queues := self._get_queue_names()) != self._queues:
            for name in queues - self._served:  # before its first message, and off the threads that must not wait
                self._scopes.get_destinations(name)
                if self._catalog.policies():
                    self.broker.get_traits(name)
                    self._courier.watch_queue(name)
            self._queues = queues
            self._served |= queues
            self._mailbox.post(e.Consuming(queues))

    def _hand_back_prefetched(self) -> None:
        """Governed tasks that are queued for the pool, which may or may not still run them."""
        self._express.recall()
        for attempt in list(self._runner.attempts.copy().values()):
            if not attempt.start and self._runner.withdraw(attempt):
                self._deliveries.take(attempt.job, attempt.request, attempt.queue)
                self._deliveries.dispose([e.Dispose(attempt.job, e.Disposal.RELEASE)])

    def _leave_reminders(self) -> None:
        """Parked tasks are not in the broker, so an autoscaler would see no reason to start another worker."""
        broker = self.broker
        for queue in self._served:
            if any(map(self._store.has_parked, self._scopes.get_destinations(queue))) and not broker.get_queue_depth(
                queue
            ):
                broker.publish([broker.create_noop(queue)])

    def _guard_strategies(self) -> None:
        """A task whose `Strategy` goes round the worker's queue, as those of celery-batches do, cannot be governed."""

        def check(task: Any, queue: str | None) -> None:
            if policies := self._catalog.over(task, queue):
                raise ConfigurationError(
                    f"task {task.name!r} is under the policy {policies[0].name!r}, but its Strategy does not hand "
                    "requests to the worker, so it cannot be governed; take it out of that policy"
                )

        def check_message(task: Any, message: Any) -> None:
            try:
                check(task, message.delivery_info.get(transports.QUEUE))
            except ConfigurationError as error:
                logger.critical("celery-governor: %s", error)
                raise WorkerShutdown(1) from None

        for task in self._catalog.tasks():
            if not private.reaches_intake(self._consumer, task):
                check(task, None)
                private.guard_strategy(self._consumer, task.name, partial(check_message, task))

    def _spawn(self, name: str, target: Callable[..., None], *args: Any) -> threading.Thread:
        return start_thread(name, partial(target, *args), self._loop.stop_worker)
