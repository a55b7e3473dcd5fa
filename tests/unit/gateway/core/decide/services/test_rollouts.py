"""Readiness, restarts and rolling replacement, with the test speaking for the edges."""

import msgspec
import pytest

from spanloom_gateway.core.commands import RefusedError, Schedule, SetSilent
from spanloom_gateway.core.decide.dispatch import decide
from spanloom_gateway.core.queries.services import endpoints
from spanloom_schemas.log.observations import Endpoint, PartRefused, ReadinessChanged
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.log.records import Body, decode_full_body, make_record
from tests.support.regions import region
from tests.support.scripted import ScriptedCore
from tests.support.services import change_of, replicas_in

ROLLOUT = {"extra": 1, "settle_s": 10, "ready_within_s": 100}


class Core(ScriptedCore):
    def __init__(self, replicas, nodes=4, **keys):
        super().__init__(region(a=[nodes]))
        keys = {"image": "one", "ports": {"http": 80}, "rollout": ROLLOUT, "env": {"A": "1"}} | keys
        self.submit("chat", 8, kind="service", replicas=replicas, checkpoint_grace_s=5, **keys)
        for number in range(min(replicas, nodes)):
            self.bring_up(f"chat-{number}")

    def bring_up(self, name, ready=True):
        self.hold(name)
        self.start(name)
        if ready:
            self.check_passes(name, True)

    def check_passes(self, name, passes):
        endpoint = Endpoint(name, {"http": 8000}) if passes else None
        self.hear(ReadinessChanged("a", self.attempt(name).id, endpoint))

    def update(self, **keys):
        self.do(change_of(**keys))

    def listed(self):
        return [each.replica for each in endpoints(self.state, "chat").endpoints]

    def images(self):
        return {each.name: self.state.jobs[each.id].spec.image for each in replicas_in(self.state)}


def test_a_replica_is_listed_only_while_it_passes_its_check_and_is_in_reach():
    core = Core(2)
    core.check_passes("chat-0", False)
    assert core.listed() == ["chat-1"]
    core.check_passes("chat-0", True)
    core.do(SetSilent("a", True))
    assert core.listed() == []
    core.do(SetSilent("a", False))
    assert core.listed() == ["chat-0", "chat-1"]


def test_an_unready_replica_is_dropped_first_and_is_unlisted_before_it_stops():
    core = Core(3)
    core.check_passes("chat-1", False)
    core.update(replicas=2)
    assert core.listed() == ["chat-0", "chat-2"]
    core.update(replicas=0)
    assert (core.listed(), core.status("chat-0")) == ([], "checkpointing: scaled_down")
    core.wait(5)
    assert core.status("chat-0") == "stopping: scaled_down"


@pytest.mark.parametrize("outcome", ["failed", "finished"])
def test_a_replica_that_exits_restarts_after_ever_longer_pauses_until_it_has_run_steadily(outcome):
    core, pauses_s = Core(2), []
    for runs_s in (0, 0, 0, 0, 600, 0):
        core.wait(runs_s)
        core.end("chat-0", outcome)
        assert (core.status("chat-0"), core.listed()) == ("queued: backing_off", ["chat-1"])
        pauses_s.append(core.next_deadline_s() - core.now_s)
        core.wait(pauses_s[-1])
        core.bring_up("chat-0", ready=False)
        assert core.listed() == ["chat-1"], "the last run's readiness counted for this one"
    assert pauses_s == [1, 2, 4, 8, 1, 1]


def test_a_replica_that_never_stops_failing_gets_a_fresh_record():
    core = Core(1)
    while core.job("chat-0").state != "cancelled":
        core.end("chat-0", "failed")
        core.wait(300)
        if core.job("chat-0").state == "starting":
            core.bring_up("chat-0", ready=False)
    assert (len(core.job("chat-0").runs), list(core.images())) == (256, ["chat-1"])


def test_an_old_replica_goes_only_when_a_new_one_is_ready_and_has_settled():
    core = Core(2)
    core.update(image="two", env={"A": None, "B": "2"})
    assert core.images() == {"chat-0": "one", "chat-1": "one", "chat-2": "two"}
    assert core.state.jobs["chat-2"].spec.env == {"B": "2"}
    core.bring_up("chat-2")
    assert core.listed() == ["chat-0", "chat-1", "chat-2"]
    assert core.next_deadline_s() == 10
    core.wait(10)
    assert core.images() == {"chat-1": "one", "chat-2": "two", "chat-3": "two"}
    core.bring_up("chat-3")
    core.wait(10)
    assert (core.listed(), core.job("chat").serving.updated) == (["chat-2", "chat-3"], 2)


def test_a_rollout_halts_if_a_new_replica_never_becomes_ready_and_the_old_revision_serves_on():
    core = Core(2)
    core.update(image="broken")
    core.bring_up("chat-2", ready=False)
    core.wait(109)
    assert core.status("chat") == "running"
    core.wait(1)
    assert (core.status("chat"), core.listed()) == ("running: rollout_halted", ["chat-0", "chat-1"])
    assert core.status("chat-2") == "stopping: rollout_halted"
    core.update(replicas=3)
    assert core.images() == {"chat-0": "one", "chat-1": "one", "chat-3": "one"}


def test_a_program_that_starts_and_soon_fails_replaces_nothing_even_with_no_check():
    core = Core(2, ports={})
    core.update(image="broken")
    while core.status("chat") != "running: rollout_halted":
        assert core.now_s < 200
        if core.job("chat-2").state == "starting":
            core.bring_up("chat-2", ready=False)
            core.wait(2)
            core.end("chat-2", "failed")
        core.wait(1)
    assert core.images() == {"chat-0": "one", "chat-1": "one"}
    assert "in a: failed" in core.job("chat").reason.message


def test_a_rollout_that_the_edge_refuses_halts_and_gives_the_edges_reason():
    core = Core(1)
    core.update(template={"spec": {"hostPID": True}})
    while core.status("chat") != "running: rollout_halted":
        assert core.now_s < 200
        if core.job("chat-1").state == "starting":
            refusal = Reason("template_refused", "hostPID is not allowed")
            core.hear(PartRefused("a", core.attempt("chat-1").id, refusal, lasting=True))
        core.wait(1)
    assert "hostPID is not allowed" in core.job("chat").reason.message


def test_going_back_to_the_old_program_keeps_its_replicas_and_a_mended_one_rolls_again():
    core = Core(2)
    core.update(image="broken")
    core.bring_up("chat-2", ready=False)
    core.wait(110)
    core.update(image="one")
    assert (core.status("chat"), core.images()) == ("running", {"chat-0": "one", "chat-1": "one"})
    core.update(image="mended")
    assert (core.job("chat").serving.revision, core.images()["chat-3"]) == (3, "mended")


def test_with_no_room_a_rollout_waits_without_halting_until_it_may_take_a_replica_away():
    core = Core(2, nodes=2)
    core.update(image="two")
    core.wait(1000)
    assert "rollout.unavailable" in core.job("chat").reason.message
    core.update(rollout=ROLLOUT | {"unavailable": 1})
    assert (core.listed(), core.status("chat-2")) == (["chat-1"], "starting: awaiting_vacancy")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"per_cluster": {"b": {"image": "two"}}}, "unknown cluster 'b'"),
        ({"schedule": {"time_zone": "Mars"}}, "unknown time zone 'Mars'"),
        ({"image": "two"}, "a has an image of its own"),
    ],
)
def test_an_invalid_update_changes_nothing_not_even_the_count_that_came_with_it(keys, message):
    core = Core(2, per_cluster={"a": {"image": "own"}})
    before = core.job("chat")
    with pytest.raises(RefusedError, match=message):
        core.update(replicas=1, **keys)
    assert core.job("chat") == before


def test_two_updates_in_one_record_both_apply_and_both_are_sealed():
    core = Core(1)
    changes = (change_of(command=["private-command"]), change_of(image="two", env={"B": "private-value"}))
    events = [event for change in changes for event in decide(core.state, change, 0)]
    record = make_record(Body(1, 1, 1, 0, events), "00")
    assert b"private-" not in bytes(record.body)
    redacted = decode_full_body(msgspec.structs.replace(record, private={})).events
    assert [event.change.image for event in redacted] == [None, "two"]
    core.hear(*decode_full_body(record).events)
    spec = core.state.jobs["chat-1"].spec
    assert (spec.image, spec.command, spec.env) == (
        "two",
        ("private-command",),
        {"A": "1", "B": "private-value"},
    )


def test_a_rollout_pauses_while_its_new_replica_is_out_of_reach_and_then_goes_on():
    core = Core(1)
    core.update(image="two")
    core.bring_up("chat-1")
    core.do(SetSilent("a", True))
    core.wait(1000)
    assert list(core.images()) == ["chat-0", "chat-1"]
    core.do(SetSilent("a", False))
    core.wait(core.next_deadline_s() - core.now_s)
    assert list(core.images()) == ["chat-1"]


def test_a_replica_that_is_listed_just_before_its_retirement_is_recorded_still_drains():
    core = Core(0)
    core.update(replicas=1)
    core.bring_up("chat-0", ready=False)
    core.ask(change_of(replicas=0))
    retirement = decide(core.state, Schedule(), 0, core.memory)
    core.record(ReadinessChanged("a", core.attempt("chat-0").id, Endpoint("host", {"http": 80})), *retirement)
    assert core.status("chat-0") == "checkpointing: scaled_down"


def test_an_old_replica_that_crashes_during_a_broken_rollout_comes_back():
    core = Core(1)
    core.update(image="broken")
    core.bring_up("chat-1", ready=False)
    core.end("chat-0", "failed")
    core.wait(1)
    assert core.images() == {"chat-0": "one", "chat-1": "broken"}
    core.bring_up("chat-0")
    core.wait(109)
    assert (core.status("chat"), core.listed()) == ("running: rollout_halted", ["chat-0"])


def test_an_update_replaces_a_crashing_program_that_has_no_room_beside_it():
    core = Core(2, nodes=2)
    for name in ("chat-0", "chat-1"):
        core.end(name, "failed")
    core.update(image="mended")
    core.bring_up("chat-2")
    core.wait(1)
    core.bring_up("chat-0", ready=False)
    core.wait(9)
    core.end("chat-0", "failed")
    assert core.images() == {"chat-2": "mended", "chat-3": "mended"}


def test_a_rollout_halts_if_its_new_replica_is_ready_only_for_a_moment():
    core = Core(2)
    core.update(image="hangs")
    core.bring_up("chat-2")
    core.check_passes("chat-2", False)
    core.wait(110)
    assert core.status("chat") == "running: rollout_halted"
    assert core.images() == {"chat-0": "one", "chat-1": "one"}


def test_a_rollout_that_has_a_sound_replica_waits_for_one_that_falters_and_says_so():
    core = Core(2)
    core.update(image="two")
    core.bring_up("chat-2")
    core.wait(10)
    core.bring_up("chat-3")
    core.check_passes("chat-3", False)
    core.wait(1000)
    assert core.status("chat") == "running: unready"
    assert "chat-3 no longer passes" in core.job("chat").reason.message
