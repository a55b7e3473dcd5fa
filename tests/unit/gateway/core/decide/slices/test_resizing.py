"""A slice's changes, while edges and the fabric driver are slow, silent or unwilling."""

from functools import partial

import pytest
from msgspec.structs import replace

from spanloom_gateway.core.assignments.edges import Projection
from spanloom_gateway.core.commands import (
    Change,
    Configure,
    DeclareLost,
    Drain,
    ReportFabric,
    SetSilent,
    Submit,
)
from spanloom_gateway.core.queries.explain import place_in_line
from spanloom_gateway.core.queries.region import drain_view
from spanloom_gateway.core.queries.tenants import tenant_tree
from spanloom_gateway.core.snapshot import restore, save
from spanloom_schemas.log.decisions import GangAborted
from spanloom_schemas.log.observations import AddressesFound, HealthChanged, PartEnded, PartRefused
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.spec.job import JobChange
from spanloom_schemas.spec.region import KeyRange, Policy, Tenant
from tests.support.invariants import fingerprint
from tests.support.regions import ACTOR, RecordedWorld, job, region
from tests.support.scripted import ScriptedCore

KEYS = KeyRange(1, 9)


class Lab(ScriptedCore):
    """A slice `lab` with a job `inner` in it. After every record, a snapshot agrees with the state."""

    def __init__(self, where, gpus=8, **keys):
        super().__init__(where)
        self.submit("lab", gpus, kind="slice", **keys)
        self.confirm()
        self.restart()
        self.run("inner", 4, slice="lab", preemptible=keys.get("preemptible", True))

    def record(self, *events):
        super().record(*events)
        if self.state.config.name:
            assert fingerprint(restore(save(self.state))) == fingerprint(self.state)

    def confirm(self):
        self.do(ReportFabric(self.state.fabric.version))

    def let_go(self, clusters=None):
        """The edges end the slice's attempt that is leaving."""
        (old,) = (each for each in self.state.attempts.leaving if each.job.id == "lab")
        self.hear(*(PartEnded(cluster, old.id, "stopped") for cluster in clusters or old.clusters))

    def restart(self):
        self.hold("lab")
        self.start("lab")

    def resize(self, gpus):
        self.change("lab", gpus=gpus)
        self.let_go()

    def refuse(self, *nodes):
        self.hear(PartRefused("a", self.attempt("lab").id, Reason("busy", "not now"), nodes=nodes))

    def configure(self, **keys):
        self.do(Configure(ACTOR, replace(self.state.config, **keys)))

    def nodes(self):
        return sorted(node.name for node in self.attempt("lab").footprint.all_nodes())

    def is_undisturbed(self):
        return self.status("inner") == "running" and len(self.job("inner").runs) == 1


def test_a_slice_with_a_lifetime_is_resized_like_any_other():
    lab = Lab(region(a=[2]), lifetime_s=1000)
    lab.resize(16)
    lab.restart()
    assert (lab.status("lab"), lab.nodes()) == ("running", ["a0-0", "a0-1"])


def test_growth_that_the_driver_fails_leaves_the_slice_as_it_was_and_is_tried_ever_more_seldom():
    lab = Lab(region(a=[2], partition_keys=KEYS))
    lab.change("lab", gpus=16)
    for pause_s in (1, 2, 4):
        lab.let_go()
        assert lab.status("lab") == "starting: awaiting_fabric"
        lab.do(ReportFabric(lab.state.fabric.version, "it is down"))
        lab.let_go()
        lab.restart()
        assert "pause: the fabric driver failed: it is down" in lab.job("lab").reason.message
        assert [each.nodes for each in lab.state.fabric.partitions["lab"][0].members] == [("a0-0",)]
        lab.wait(pause_s - 0.5)
        assert (lab.status("lab"), lab.nodes()) == ("running: growing", ["a0-0"])
        lab.wait(0.5)
    lab.let_go()
    lab.confirm()
    lab.restart()
    assert (lab.status("lab"), lab.nodes(), lab.is_undisturbed()) == ("running", ["a0-0", "a0-1"], True)


def test_a_shrink_does_not_wait_for_the_driver_but_growing_back_does():
    lab = Lab(region(a=[2], partition_keys=KEYS), 16)
    lab.resize(8)
    lab.restart()
    lab.run("next", 4, slice="lab")
    lab.resize(16)
    lab.hold("lab")
    assert lab.status("lab") == "starting: awaiting_fabric"


def test_a_slice_grows_elsewhere_when_an_edge_refuses_a_new_node():
    lab = Lab(region(a=[3]))
    lab.resize(16)
    lab.refuse("a0-1")
    lab.restart()
    lab.let_go()
    lab.restart()
    assert (lab.nodes(), lab.is_undisturbed()) == (["a0-0", "a0-2"], True)


def test_a_slice_that_its_edge_keeps_refusing_checkpoints_its_jobs_in_the_end():
    lab = Lab(region(a=[2]))
    lab.resize(16)
    for _ in range(4):
        assert lab.is_undisturbed()
        lab.refuse()
    assert lab.status("inner") == "checkpointing: displaced"


def test_a_repair_whose_spare_fails_too_keeps_the_jobs_on_the_sound_node():
    lab = Lab(region(a=[4]), 16)
    lab.hear(HealthChanged("a", "a0-1", "down"))
    lab.hear(HealthChanged("a", "a0-2", "down"))
    for _ in range(2):
        lab.let_go()
        lab.restart()
        lab.wait(1)
    assert (lab.nodes(), lab.is_undisturbed()) == (["a0-0", "a0-3"], True)


def test_a_resize_sits_out_a_silent_cluster():
    lab = Lab(region({"ab": 400}, a=[2], b=[2]), 24)
    lab.change("lab", gpus=32)
    lab.let_go("a")
    lab.do(SetSilent("b", True))
    lab.wait(1000)
    lab.do(SetSilent("b", False))
    lab.let_go("b")
    lab.restart()
    assert (len(lab.nodes()), lab.is_undisturbed()) == (4, True)


def test_a_resize_goes_on_without_a_cluster_that_is_declared_lost():
    lab = Lab(region({"ab": 400}, a=[2], b=[2]), 24)
    (kept,) = lab.attempt("inner").clusters
    (lost,) = {"a", "b"} - {kept}
    lab.change("lab", gpus=32)
    lab.let_go(kept)
    lab.do(SetSilent(lost, True))
    lab.do(DeclareLost(ACTOR, lost))
    lab.restart()
    assert (lab.attempt("lab").clusters, lab.is_undisturbed()) == ([kept], True)


def test_a_slice_shrinks_although_its_tenant_stays_above_a_lowered_ceiling():
    lab = Lab(region(a=[3], tenants=(Tenant("t"),)), 16)
    lab.run("outside", 8)
    lab.configure(tenants=(Tenant("t", ceiling={"gpus": 12}),))
    lab.resize(8)
    lab.restart()
    assert (lab.status("lab"), lab.is_undisturbed()) == ("running", True)
    lab.change("lab", gpus=12)
    assert lab.job("lab").reason.message.endswith("4 more; they would pass the ceiling of t on gpus")


def test_a_slice_that_is_resized_while_it_starts_grows_once_it_runs():
    lab = Lab(region(a=[3]))
    lab.resize(16)
    lab.change("lab", gpus=24)
    lab.restart()
    assert len(lab.nodes()) == 3


def test_jobs_that_wait_in_a_slice_start_after_the_tenants_have_changed():
    lab = Lab(region(a=[1], tenants=(Tenant("t"),)), 4)
    for name in ("one", "two"):
        lab.submit(name, 2, slice="lab")
    lab.configure(tenants=(Tenant("t", weight=2),))
    lab.end("inner", "finished")
    assert lab.status("one") == lab.status("two") == "starting"


def test_a_slice_does_not_grow_in_a_cluster_that_its_tenant_has_lost():
    lab = Lab(region(a=[2], b=[2], tenants=(Tenant("t", clusters=("a",)),)))
    lab.configure(tenants=(Tenant("t", clusters=("b",)),))
    lab.change("lab", gpus=16)
    assert lab.attempt("lab").clusters == ["b"]


def test_growth_never_moves_a_job_that_is_not_preemptible():
    lab = Lab(region(a=[1], b=[2], tenants=(Tenant("t", floor={"gpus": 16}),)), preemptible=False)
    lab.change("lab", gpus=16)
    assert (lab.status("lab"), lab.is_undisturbed()) == ("running: growing", True)


def test_jobs_that_wait_in_a_slice_count_for_their_tenant_and_have_places_in_line():
    lab = Lab(region(a=[1]), 4)
    lab.submit("late", 4, slice="lab")
    lab.submit("later", 2, slice="lab")
    assert tenant_tree(lab.state).tenants[0].waiting_jobs == 2
    assert place_in_line(lab.state, lab.state.jobs["later"]) == 2


def test_a_drain_names_the_jobs_in_a_slice_that_stays_and_a_new_one_is_told_of_it():
    lab = Lab(region(a=[2], tenants=(Tenant("t", floor={"gpus": 8}),)), preemptible=False)
    lab.run("meek", 1, slice="lab")
    lab.do(Drain(ACTOR, "a", True, nodes=("a0-0",)))
    listed = {each.name: each.preemptible for each in drain_view(lab.state, "a").jobs}
    assert listed == {"lab": False, "inner": False, "meek": False}
    assert "such as a0-0, are drained" in lab.submit("new", 1, slice="lab").reason.message


def test_a_job_with_none_ahead_of_it_in_its_slice_is_about_to_start():
    lab = Lab(region(a=[1]))
    lab.ask(Submit(ACTOR, "new", job("new", 1, slice="lab")))
    assert lab.status("new") == "queued: about_to_start"


def test_a_job_is_told_that_its_slices_cluster_is_silent():
    lab = Lab(region(a=[1]))
    lab.do(SetSilent("a", True))
    assert lab.submit("new", 1, slice="lab").reason.message.endswith("nothing is heard from a")


def test_a_spanning_jobs_workers_still_reach_each_other_while_it_saves():
    lab = Lab(region({"ab": 400}, a=[2], b=[2]), 32)
    lab.run("wide", 24, slice="lab")
    lab.hear(AddressesFound("b", lab.attempt("wide").id, ("10.0.0.7",)))
    lab.resize(8)
    parts = Projection().changes(lab.state, 1, 0)["a"].parts
    assert (lab.job("wide").state, [peer for part in parts for peer in part.peers]) == (
        "checkpointing",
        ["10.0.0.7"],
    )


def test_a_new_gateway_can_stop_an_aborted_gang_whose_tenant_has_gone():
    core = ScriptedCore(region(a=[1], tenants=(Tenant("t"), Tenant("u"))))
    core.submit("lab", 8, kind="slice", tenant="t")
    core.cancel("lab")
    core.do(Configure(ACTOR, replace(core.state.config, tenants=(Tenant("u"),))))
    assert len(Projection().changes(restore(save(core.state)), 1, 0)["a"].parts) == 1


def test_a_resize_does_not_renew_a_slices_protection_from_fair_share():
    world = RecordedWorld(
        region(a=[2], tenants=(Tenant("rich"), Tenant("poor")), policy=Policy(unsaved_protection_s=0))
    )
    world.place("lab", 16, kind="slice", tenant="rich")
    world.submit("waits", 8, tenant="poor")
    for at_s, gpus in ((300, 15), (500, 14)):
        world.clock.at(at_s, partial(world.command, Change(ACTOR, "lab", JobChange(gpus=gpus))))
    world.run_until(2000)
    assert [run.ended_by for run in world.job("lab").runs] == ["resized", "resized", "preempted"]
    assert world.job("waits").runs[0].start_s == world.state.config.policy.min_run_s


def test_a_slice_that_leaves_a_cluster_gives_back_its_link_to_it():
    world = RecordedWorld(region({"ab": 400, "bc": 400}, a=[2], b=[2], c=[1]))
    assert len(world.place("lab", 40, kind="slice", spine_gbps=100).spine) == 2
    world.command(Change(ACTOR, "lab", JobChange(gpus=32)))
    world.run_until(1)
    links = world.state.federation.spine.links
    assert {between: link.reserved_mbps for between, link in links.items()} == {
        ("a", "b"): 100_000,
        ("b", "c"): 0,
    }


def test_gpus_stay_booked_under_a_job_when_the_next_place_is_given_up_just_as_the_old_one_goes():
    lab = Lab(region(a=[2]))
    lab.change("lab", gpus=16)
    old, claim = lab.state.jobs["lab"].attempt, lab.state.jobs["lab"].successor
    lab.record(PartEnded("a", old.id, "stopped"), GangAborted(0, claim.id, Reason("preempted", "stopped")))
    (worker,) = lab.job("inner").runs[0].workers
    assert lab.state.clusters["a"].nodes[worker.node].held == sum(1 << gpu for gpu in worker.gpus)


@pytest.mark.parametrize(("min_gpus", "held"), [(None, 8), (8, 12)])
def test_a_growing_slice_evicts_only_for_a_size_that_its_floor_covers_whole(min_gpus, held):
    world = RecordedWorld(region(a=[2], tenants=(Tenant("a", floor={"gpus": 12}), Tenant("b"))))
    world.place("lab", 8, tenant="a", kind="slice", min_gpus=min_gpus)
    for name in ("first", "second"):
        world.place(name, 4, tenant="b", checkpoint_s=1)
    world.command(Change(ACTOR, "lab", JobChange(gpus=16)))
    world.run_until(1000)
    assert world.state.jobs["lab"].attempt.gpus == held
    assert sum(len(world.job(name).runs) for name in ("first", "second")) == 2
    assert world.state.accounts["b"].used["gpus"] == 1000 * (16 - held)
