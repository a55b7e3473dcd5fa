"""Slices and arrays, through the gateway's and the edges' cores."""

import pytest

from spanloom_gateway.core.commands import Cancel, Change, Drain, RefusedError
from spanloom_gateway.core.queries.explain import plan, why
from spanloom_gateway.core.queries.jobs import job_page
from spanloom_gateway.core.snapshot import restore, save
from spanloom_schemas.log.observations import HealthChanged, PartRefused
from spanloom_schemas.spec.job import JobChange
from spanloom_schemas.spec.region import Tenant
from tests.support.invariants import check
from tests.support.regions import ACTOR, RecordedWorld, job, region

TWO_TENANTS = (Tenant("owner", floor={"gpus": 16}), Tenant("guest"))


class Site(RecordedWorld):
    def do(self, command):
        self.command(command)
        self.wait(0)

    def wait(self, seconds):
        until_s = self.clock.now_s + seconds
        self.clock.at(until_s, lambda: None)
        self.run_until(until_s)
        check(self.state)
        assert not any(isinstance(event, PartRefused) for event in self.events)

    def resize(self, name, gpus):
        self.do(Change(ACTOR, name, JobChange(gpus=gpus)))

    def fail(self, node):
        self.record(HealthChanged(node[0], node, "down"))
        self.wait(0)

    def held(self, name):
        """GPUs by node, in the latest run."""
        held = {}
        for worker in self.job(name).runs[-1].workers:
            held[worker.node] = held.get(worker.node, 0) + len(worker.gpus)
        return held

    def ends(self, name):
        return [run.ended_by for run in self.job(name).runs]

    def status(self, name):
        record = self.job(name)
        return f"{record.state}: {record.reason.code}" if record.reason else record.state


def site(*racks, **parts):
    return Site(region(a=list(racks), **parts))


def refusal(world, *arguments, **keys):
    with pytest.raises(RefusedError) as caught:
        world.submit(*arguments, **keys)
    return f"{caught.value.reason.code}: {caught.value}"


def test_a_slice_takes_the_fewest_nodes_and_only_it_is_charged():
    world = site(2, 4)
    world.place("lab", 20, kind="slice")
    world.place("trial", 8, slice="lab")
    assert sorted(world.held("lab").values()) == [4, 8, 8]
    assert {node[:2] for node in world.held("lab")} == {"a1"}
    assert world.state.accounts["default"].used["gpus"] == 20_000


def test_a_gateway_forgets_the_middle_of_a_long_series_of_resizes():
    world = site(4)
    world.state = restore(save(world.state), max_finished_jobs=10)
    world.place("lab", 8, kind="slice")
    for at in range(30):
        world.wait(1)
        world.resize("lab", 8 if at % 2 else 16)
    assert [run.attempt for run in world.job("lab").runs] == [1, *range(13, 32)]
    assert (lab := world.state.jobs["lab"]).kind.started_s(lab.runs[-1]) == 0


def test_a_job_gets_the_largest_workers_that_the_slices_shape_allows():
    world = site(2)
    world.place("x", 4)
    world.place("blocker", 4)
    world.place("y", 4)
    world.do(Cancel(ACTOR, "blocker"))
    world.place("lab", 8, kind="slice")
    assert [len(worker.gpus) for worker in world.place("wide", 8, slice="lab").workers] == [4, 4]
    assert "its nodes have 4, 4 H100" in refusal(world, "tp", 8, slice="lab", parallelism={"tensor": 8})


def test_jobs_share_the_spine_that_a_spanning_slice_holds():
    world = Site(region({"ab": 400}, a=[1], b=[1]))
    world.place("lab", 16, kind="slice", spine_gbps=300)
    assert [hold.gbps for hold in world.place("all", 16, slice="lab", spine_gbps=250).spine] == [250]
    assert world.state.federation.spine.link("a", "b").reserved_mbps == 300_000
    assert refusal(world, "greedy", 16, slice="lab", spine_gbps=350).startswith("never_fits_slice")


def test_the_next_job_starts_when_the_last_one_ends():
    world = site(1)
    world.place("lab", 4, kind="slice")
    for name in "abc":
        world.submit(name, 4, slice="lab", runs_s=10)
    assert (world.status("c"), why(world.state, "c").place_in_line) == ("queued: slice_full", 2)
    world.wait(30)
    assert [world.job(name).runs[0].start_s for name in "abc"] == [0, 10, 20]


def test_a_job_that_passed_a_blocked_one_makes_way_for_it():
    world = site(1)
    world.place("lab", 8, kind="slice")
    world.place("first", 4, slice="lab", runs_s=100)
    world.submit("wide", 8, slice="lab", runs_s=10)
    world.place("filler", 4, slice="lab", checkpoint_s=5)
    world.wait(200)
    assert world.job("wide").runs[0].start_s == 105
    assert (world.ends("filler"), world.job("filler").runs[0].preempted_by) == (["preempted", None], "wide")


def test_a_higher_priority_evicts_only_as_much_as_it_needs():
    world = site(1)
    world.place("lab", 8, kind="slice")
    for name in "abcd":
        world.place(name, 2, slice="lab", checkpoint_s=0)
    world.place("urgent", 4, slice="lab", priority=1)
    assert [world.ends(name) for name in "abcd"] == [[None], [None], ["preempted"], ["preempted"]]


def test_growing_keeps_the_jobs_running_and_stays_near():
    world = site(3, 3)
    world.place("lab", 6, kind="slice")
    world.place("old", 6, slice="lab")
    world.resize("lab", 16)
    world.place("new", 8, slice="lab")
    assert (world.ends("old"), world.ends("lab")) == ([None], ["resized", None])
    assert world.held("lab") == {"a0-0": 8, "a0-1": 8}


def test_a_slice_that_cannot_grow_yet_says_so_and_grows_later():
    world = site(2)
    world.place("lab", 8, kind="slice")
    world.place("other", 8, runs_s=50)
    world.resize("lab", 16)
    assert world.status("lab") == "running: growing"
    world.wait(50)
    assert sum(world.held("lab").values()) == 16


def test_growth_keeps_the_slices_bound():
    world = site(1, 2)
    world.place("lab", 8, kind="slice", within="rack")
    world.resize("lab", 16)
    assert world.held("lab") == {"a1-0": 8, "a1-1": 8}


def test_growth_inside_the_floor_takes_back_what_was_lent():
    world = site(2, tenants=TWO_TENANTS)
    world.place("lab", 8, kind="slice", tenant="owner")
    world.place("inside", 8, slice="lab", tenant="owner")
    world.place("borrower", 8, tenant="guest", checkpoint_s=5)
    world.resize("lab", 16)
    world.wait(5)
    assert (sum(world.held("lab").values()), world.status("lab")) == (16, "running")
    assert (world.ends("inside"), world.ends("borrower")) == ([None], ["preempted"])


def test_shrinking_gives_up_idle_gpus_first():
    world = site(2)
    world.place("lab", 16, kind="slice")
    world.place("brief", 8, slice="lab", runs_s=1)
    world.place("long", 8, slice="lab")
    world.wait(1)
    world.resize("lab", 8)
    assert (world.ends("long"), world.held("lab")) == ([None], world.held("long"))


def test_a_displaced_job_checkpoints_before_anyone_gets_its_gpus():
    world = site(2)
    world.place("lab", 16, kind="slice")
    world.place("older", 8, slice="lab")
    world.place("younger", 8, slice="lab", checkpoint_s=7)
    world.submit("outside", 8)
    world.resize("lab", 8)
    world.wait(100)
    assert (world.ends("older"), world.ends("younger")) == ([None], ["migrated"])
    assert world.state.jobs["younger"].resume_from == "younger/1"
    assert world.job("outside").runs[0].start_s == 7


def test_an_evicted_slice_checkpoints_its_jobs_within_its_own_grace_and_resumes_them():
    world = site(2, tenants=TWO_TENANTS)
    world.place("lab", 16, kind="slice", tenant="guest", checkpoint_grace_s=20)
    world.place("saves", 8, slice="lab", tenant="guest", checkpoint_s=5)
    world.place("deaf", 8, slice="lab", tenant="guest", checkpoint_grace_s=600)
    world.submit("claim", 16, tenant="owner", runs_s=100)
    world.wait(50)
    assert world.status("saves") == "queued: slice_not_ready"
    world.wait(100)
    assert [(run.start_s, run.end_s) for run in world.job("saves").runs] == [(0, 5), (120, None)]
    assert (world.job("claim").runs[0].start_s, world.job("deaf").runs[0].preempted_by) == (20, "claim")


def test_a_failed_node_is_replaced_and_only_its_job_restarts():
    world = site(3)
    world.place("lab", 16, kind="slice")
    (hit,), (spared,) = (world.place(name, 8, slice="lab").workers for name in ("hit", "spared"))
    world.fail(hit.node)
    assert (world.ends("hit"), world.ends("spared")) == (["fault", None], [None])
    assert world.held("lab") == {spared.node: 8, "a0-2": 8}


def test_with_no_spare_an_elastic_slice_runs_smaller_until_the_node_is_back():
    world = site(2)
    world.place("lab", 16, kind="slice", min_gpus=8)
    (worker,) = world.place("spared", 8, slice="lab").workers
    (other,) = {"a0-0", "a0-1"} - {worker.node}
    world.fail(other)
    assert world.held("lab") == {worker.node: 8}
    world.record(HealthChanged("a", other, "healthy"))
    world.wait(0)
    assert (sum(world.held("lab").values()), world.ends("spared")) == (16, [None])


def test_a_drained_node_is_replaced_after_its_job_has_saved():
    world = site(2)
    world.place("lab", 8, kind="slice")
    world.place("inside", 8, slice="lab", checkpoint_s=5)
    world.do(Drain(ACTOR, "a", True, nodes=("a0-0",)))
    world.wait(5)
    assert (world.ends("inside"), world.held("inside")) == (["migrated", None], {"a0-1": 8})


def test_a_slice_ends_at_its_lifetime_once_its_jobs_have_saved():
    world = site(1)
    world.place("lab", 8, kind="slice", lifetime_s=100)
    world.place("running", 8, slice="lab", checkpoint_s=5)
    world.submit("waiting", 8, slice="lab")
    world.wait(200)
    assert (world.status("lab"), world.job("lab").runs[0].end_s) == ("succeeded: slice_expired", 105)
    assert world.status("running") == world.status("waiting") == "cancelled: slice_ended"
    assert world.state.jobs["running"].resume_from == "running/1"


def test_the_idle_timeout_counts_from_the_last_jobs_end():
    world = site(1)
    world.place("lab", 8, kind="slice", idle_timeout_s=60)
    world.wait(50)
    world.place("inside", 8, slice="lab", runs_s=500)
    world.wait(1000)
    assert world.job("lab").runs[0].end_s == 610


def test_deleting_a_slice_cancels_its_jobs_and_frees_its_name():
    world = site(1)
    world.place("lab", 8, kind="slice")
    world.place("inside", 8, slice="lab", checkpoint_s=5)
    world.do(Cancel(ACTOR, "lab"))
    assert (world.status("inside"), world.state.attempts) == ("cancelled: slice_ended", {})
    assert refusal(world, "late", 1, slice="lab").startswith("unknown_slice")


@pytest.mark.parametrize(
    ("gpus", "keys", "expected"),
    [
        (9, {"slice": "lab"}, "larger_than_slice: gpus: it needs 9, and slice lab has 8"),
        (1, {"slice": "lab", "tenant": "guest"}, "unknown_slice: slice: tenant guest has no slice 'lab'"),
        (1, {"slice": "lab", "preemptible": False}, "outside_floor"),
        (1, {"slice": "lab", "exclusive": True}, "never_fits_slice: exclusive"),
        (1, {"slice": "lab", "accelerator": {"models": ["L40S"]}}, "never_fits_slice"),
        (1, {"kind": "slice", "command": ["true"]}, "invalid_job: command"),
        (1, {"kind": "slice", "slice": "lab"}, "invalid_job: slice"),
        (0, {"kind": "slice"}, "invalid_job: gpus"),
        (1, {"lifetime_s": 5}, "invalid_job: lifetime_s: only a slice"),
    ],
)
def test_bad_requests_are_refused_with_their_cause(gpus, keys, expected):
    world = site(2, tenants=TWO_TENANTS)
    world.place("lab", 8, kind="slice", tenant="owner")
    assert refusal(world, "bad", gpus, **{"tenant": "owner"} | keys).startswith(expected)


def test_a_resize_that_could_never_be_met_is_refused():
    world = site(1)
    world.place("lab", 4, kind="slice")
    world.place("plain", 4)
    for name, code in (("lab", "too_large"), ("plain", "not_a_slice")):
        with pytest.raises(RefusedError) as caught:
            world.resize(name, 9)
        assert caught.value.reason.code == code


def test_a_plan_looks_inside_the_slice():
    world = site(2)
    world.place("lab", 8, kind="slice")
    assert {worker.node for worker in plan(world.state, job("x", 4, slice="lab"), 0).workers} == {"a0-0"}
    world.place("inside", 8, slice="lab")
    assert plan(world.state, job("x", 4, slice="lab"), 0).reason.code == "slice_full"


def test_an_array_runs_its_copies_in_order_and_succeeds_when_all_have():
    world = site(1)
    assert world.submit("sweep", 4, array=5, runs_s=10).state == "running"
    world.wait(30)
    copies = job_page(world.state, array="sweep", limit=10).jobs
    assert [(each.name, each.runs[0].start_s) for each in copies] == [
        (f"sweep-{index}", index // 2 * 10) for index in range(5)
    ]
    assert world.status("sweep") == "succeeded"


def test_what_is_done_to_an_array_reaches_every_copy():
    world = site(1)
    world.submit("sweep", 4, array=3, checkpoint_s=0)
    world.do(Change(ACTOR, "sweep", JobChange(suspended=True)))
    assert {each.state for each in job_page(world.state, limit=10).jobs} == {"suspended"}
    world.do(Cancel(ACTOR, "sweep"))
    assert {each.state for each in job_page(world.state, limit=10).jobs} == {"cancelled"}


def test_an_array_fails_if_any_copy_does_not_succeed():
    world = site(1)
    world.submit("sweep", 4, array=3, runs_s=10)
    world.do(Cancel(ACTOR, "sweep-1"))
    world.wait(20)
    assert world.job("sweep").reason.message == "1 of its 3 jobs did not succeed"
