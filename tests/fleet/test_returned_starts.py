"""A worker that returns more scheduled starts than one call carries must not have later entries scheduled first."""

from governor.fleet.correspondence import ARRIVALS, FINISHES, Correspondence
from governor.fleet.events import Load
from governor.fleet.job import BrokerProfile, Custody, Job, Jobs, Phase, Route, Work
from governor.store.records import Finish, Outcome

BROKER = BrokerProfile(lambda: "", lambda queue: [queue])


def test_parked_starts_are_all_returned_before_scheduling():
    client = Correspondence("worker", BROKER, Jobs())
    for index in range(FINISHES + 1):
        client.finish(Finish(ticket=str(index), owner=str(index), outcome=Outcome.RETURNED), True)
    assert [client.report(Load(), 1.0).plan for _ in range(2)] == [False, True]


def test_kept_starts_are_all_returned_before_scheduling():
    def is_scheduling_requested(job_count):
        jobs = Jobs()
        for name in map(str, range(job_count)):
            work = Work(Route("q"), b"", "call", name, name, 0, "[]", ("api",), "subqueue", "flow")
            jobs.move(Job(name, Custody.BROKER, name, work, known=True), Phase.JOINING, 0.0)
        return Correspondence("worker", BROKER, jobs).report(Load(), 1.0).plan

    assert [is_scheduling_requested(count) for count in (ARRIVALS + 1, ARRIVALS - 1)] == [False, True]
