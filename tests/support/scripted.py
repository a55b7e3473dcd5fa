"""The gateway's core with no edges: the test says what they report, and when."""

from spanloom_edge.core.inventory import report_hardware
from spanloom_gateway.core.commands import Cancel, Change, Configure, Schedule, Submit
from spanloom_gateway.core.decide.dispatch import decide
from spanloom_gateway.core.decide.memory import LeaderMemory
from spanloom_gateway.core.decide.round import next_deadline_s
from spanloom_gateway.core.evolve.dispatch import evolve
from spanloom_gateway.core.queries.jobs import job_record
from spanloom_gateway.core.state.region import RegionState
from spanloom_schemas.log.decisions import LogOpened
from spanloom_schemas.log.observations import PartEnded, PartHeld, PartStarted, PartVetted
from spanloom_schemas.log.packing import FORMAT_VERSION
from spanloom_schemas.spec.job import JobChange
from tests.support.invariants import check
from tests.support.regions import ACTOR, job

_MAX_ROUNDS = 20


class ScriptedCore:
    """Checks the invariants after every step. All but `record` and `ask` then run the rounds that follow."""

    def __init__(self, where, unreported="", log_format=FORMAT_VERSION):
        self.state, self.events, self.now_s = RegionState(), [], 0
        self.memory = LeaderMemory()
        self.accepts_all = True  # or else the test answers when a job is vetted
        self.may_raise = set()  # the ids of the jobs on which deciding is meant to fail
        self.record(LogOpened(0, "scripted", 1, log_format))
        self.ask(Configure(ACTOR, where.config))
        for cluster, hardware in where.hardware.items():
            if cluster not in unreported:
                self.record(*report_hardware(cluster, hardware))

    def record(self, *events):
        for event in events:
            self.events.append(event)
            evolve(self.state, event)
        check(self.state)

    def ask(self, command):
        events = decide(self.state, command, self.now_s, self.memory)
        for job_id, error in self.memory.job_errors.items():
            if job_id not in self.may_raise:
                raise error
        if events:
            self.record(*events)
        return events

    def settle(self):
        for _ in range(_MAX_ROUNDS):
            for question in list(self.state.vetting.questions.values()) if self.accepts_all else ():
                self.record(*(PartVetted(cluster, question.began.job) for cluster in question.awaited))
            if not self.ask(Schedule()):
                assert not self.state.deadlines.due(self.now_s), "a job is due, yet the round did nothing"
                return
        raise AssertionError(f"the rounds never end: {self.events[-4:]}")

    def next_deadline_s(self):
        return next_deadline_s(self.state, self.memory, self.now_s)

    def do(self, command):
        self.ask(command)
        self.settle()

    def hear(self, *observations):
        self.record(*observations)
        self.settle()

    def wait(self, seconds):
        self.now_s += seconds
        self.settle()

    def submit(self, name, gpus, **keys):
        self.do(Submit(ACTOR, name, job(name, gpus, **keys)))
        return self.job(name)

    def cancel(self, name):
        self.do(Cancel(ACTOR, name))

    def change(self, name, **keys):
        self.do(Change(ACTOR, name, JobChange(**keys)))

    def hold(self, name, clusters=None):
        self._report(name, clusters, PartHeld)

    def start(self, name, clusters=None):
        self._report(name, clusters, PartStarted)

    def end(self, name, outcome, clusters=None):
        self._report(name, clusters, PartEnded, outcome)

    def run(self, name, gpus, **keys):
        """Submits a job and takes it all the way to running."""
        self.submit(name, gpus, **keys)
        self.hold(name)
        self.start(name)
        assert self.job(name).state == "running"

    def attempt(self, name):
        """The job's newest attempt that still holds anything."""
        return [attempt for attempt in self.state.attempts.values() if attempt.job.id == name][-1]

    def job(self, name):
        return job_record(self.state, name)

    def status(self, name):
        """The job's state, and its reason's code if it has one."""
        record = self.job(name)
        return f"{record.state}: {record.reason.code}" if record.reason else record.state

    def _report(self, name, clusters, kind, *details):
        attempt = self.attempt(name)
        self.hear(*(kind(cluster, attempt.id, *details) for cluster in clusters or attempt.clusters))
