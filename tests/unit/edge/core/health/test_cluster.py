import random

import pytest

from spanloom_edge.core.health.cluster import ClusterHealth, CrashedRun
from spanloom_edge.probes.health import exporters, kernel_log, node_conditions
from spanloom_schemas.log.gang import Devices
from spanloom_schemas.log.observations import NicHealthChanged
from spanloom_schemas.spec.telemetry import Rules, Telemetry
from tests.support.edge_parts import gang
from tests.support.health import CLOCKS, DBE, SBE, TEMP, WELL, XID, dcgm, inventory, listing, ports, xid_line

EVERY_S = 15
BROKEN = {1: {DBE: 2}}


class Cluster:
    """A judge, a clock, and a log that takes events as the gateway does."""

    def __init__(self, nodes=3, **rules):
        self.inventory, self.telemetry = inventory(nodes), Telemetry(rules=Rules(**rules))
        self.now_s, self.events, self.log = 0, [], {}
        self.restart()

    def restart(self):
        self.cluster_health = ClusterHealth("a", self.telemetry)
        self.cluster_health.set_inventory(self.inventory, self.now_s)

    def record(self, events):
        self.events += events
        for event in events:
            key = event.nic if isinstance(event, NicHealthChanged) else event.gpu
            for device in (None, 0, 1, 2, 3) if key is None else (key,):
                self.log.pop((event.node, device), None)
            if event.health != "healthy":
                self.log[event.node, key] = event

    def scrape(self, text, for_s=EVERY_S, source="exporter"):
        readings = exporters.parse_scrape(text, lambda labels: labels.get("node") or labels["Hostname"])
        for _ in range(for_s // EVERY_S):
            self.now_s += EVERY_S
            self.record(self.cluster_health.observe(source, readings, self.now_s))

    def conditions(self, **statuses):
        conditions = [{"type": name, "status": status} for name, status in statuses.items()]
        self.record(self.cluster_health.observe("api", [node_conditions.parse(conditions, "n0")], self.now_s))

    def kernel(self, text):
        self.record(self.cluster_health.observe_kernel("n0", kernel_log.parse(text, "n0"), self.now_s))

    def brief(self, settled=True):
        self.record(self.cluster_health.reconcile(list(self.log.values()), settled=settled))

    def time_to_recover_s(self):
        began_s = self.now_s + EVERY_S
        while self.log:
            self.scrape(dcgm("n0"))
        return self.now_s - began_s

    @property
    def unwell(self):
        return {key: event.health for key, event in self.log.items()}


def test_a_fault_is_reported_at_once_with_its_evidence_and_only_once():
    cluster = Cluster()
    cluster.scrape(dcgm("n0", BROKEN) + dcgm("n1"), for_s=3600)
    (event,) = cluster.events
    assert (event.node, event.gpu, event.health, event.since_s) == ("n0", 1, "faulty", EVERY_S)
    assert event.reasons == ("uncorrected_errors: 2 since the driver was loaded",)


@pytest.mark.parametrize("fields", [{XID: 31}, {XID: 109}, {SBE: 10**7}, {CLOCKS: 0x5}, {DBE: "NaN"}])
def test_an_applications_xid_an_old_counter_and_a_power_cap_mean_nothing(fields):
    cluster = Cluster()
    cluster.scrape(dcgm("n0", {0: fields}), for_s=3600)
    assert cluster.events == []


def test_the_xid_table_is_configuration():
    cluster = Cluster(xids={"109": "faulty", "119": "healthy"})
    cluster.scrape(dcgm("n0", {0: {XID: 109}, 1: {XID: 119}, 2: {XID: 79}}))
    assert cluster.unwell == {("n0", 0): "faulty", ("n0", 2): "faulty"}


@pytest.mark.parametrize("after", [{XID: 45}, {XID: "NaN"}])
def test_only_its_own_signal_clears_a_fault(after):
    cluster = Cluster()
    cluster.scrape(dcgm("n0", {0: {XID: 79}}))
    cluster.scrape(dcgm("n0", {0: after}), for_s=3600)
    assert cluster.unwell == {("n0", 0): "faulty"}
    assert cluster.time_to_recover_s() == 300


@pytest.mark.parametrize("fields", [{CLOCKS: 0x40}, {CLOCKS: 0x8}, {TEMP: 93}])
def test_a_slowdown_must_last(fields):
    cluster = Cluster()
    cluster.scrape(dcgm("n0", {2: fields}), for_s=60)
    assert cluster.events == []
    cluster.scrape(dcgm("n0", {2: fields}))
    assert cluster.unwell == {("n0", 2): "throttled"}


def test_a_slowdown_that_comes_half_the_time_counts():
    cluster = Cluster()
    for _ in range(100):
        cluster.scrape(dcgm("n0", {2: {CLOCKS: 0x20}}))
        cluster.scrape(dcgm("n0"))
    assert [event.health for event in cluster.events] == ["throttled"]


@pytest.mark.parametrize(("per_scrape", "unwell"), [(4, {}), (40, {("n0", 0): "throttled"})])
def test_corrected_errors_count_by_their_rate(per_scrape, unwell):
    cluster = Cluster()
    for scrape in range(480):
        cluster.scrape(dcgm("n0", {0: {SBE: 10**6 + scrape * per_scrape}}))
    assert cluster.unwell == unwell


def test_two_sources_totals_are_not_compared():
    cluster = Cluster()
    for _ in range(20):
        cluster.scrape(dcgm("n0", {0: {SBE: 10**6}}), source="one")
        cluster.scrape(dcgm("n0"), source="other")
    assert cluster.events == []


def test_a_dead_nic_takes_out_the_gpus_that_have_no_other():
    cluster = Cluster()
    cluster.scrape(ports("n0", mlx5_0=1, mlx5_1=1, mlx5_2=4, storage=1), for_s=90)
    assert cluster.unwell == {("n0", device): "faulty" for device in ("mlx5_0", "mlx5_1", 0, 1)}
    assert cluster.log["n0", 0].reasons == ("NIC mlx5_0 port_active: no port is active",)


def test_a_nics_verdict_outlasts_a_restart_and_its_nodes_and_clears_with_its_port():
    cluster = Cluster(recover_s=0)
    cluster.scrape(ports("n0", mlx5_1=1, mlx5_2=4), for_s=90)
    cluster.restart()
    cluster.brief()
    for status in ("False", "True"):
        cluster.conditions(Ready=status)
    assert (cluster.unwell, len(cluster.events)) == ({("n0", "mlx5_1"): "faulty"}, 3)
    cluster.scrape(ports("n0", mlx5_1=4, mlx5_2=4))
    assert cluster.unwell == {}


def test_a_node_that_keeps_failing_stays_out_for_longer_each_time():
    cluster, stays_s = Cluster(most_out_s=1500, forget_s=7200), []
    for quiet_s in (0, 0, 0, 0, 7200):
        cluster.now_s += quiet_s
        cluster.scrape(dcgm("n0", {1: {DBE: 1}, 2: {DBE: 1}}))
        stays_s.append(cluster.time_to_recover_s())
    assert stays_s == [300, 600, 1200, 1500, 300]


@pytest.mark.parametrize("period_s", [15, 90, 330, 1000])
@pytest.mark.parametrize("fields", [{DBE: 1}, {CLOCKS: 0x40}])
def test_a_flapping_sensor_makes_few_events(period_s, fields):
    cluster = Cluster()
    while cluster.now_s < 6 * 3600:
        cluster.scrape(dcgm("n0", {0: fields}, gpus=1), for_s=period_s)
        cluster.scrape(dcgm("n0", gpus=1), for_s=period_s)
    assert 1 <= len(cluster.events) <= 5


def test_a_bad_sensor_drains_only_a_tenth_of_the_nodes():
    cluster = Cluster(nodes=40, recover_s=0)
    cluster.scrape("".join(dcgm(f"n{at}", BROKEN) for at in range(40)))
    assert [node for (node, _), health in cluster.unwell.items() if health == "faulty"] == [
        f"n{at}" for at in range(4)
    ]
    assert cluster.log["n4", 1].health == "throttled"
    assert cluster.log["n4", 1].reasons[-1].startswith("drain_limit")
    cluster.scrape(dcgm("n0"))
    assert [(event.node, event.health) for event in cluster.events[40:]] == [
        ("n0", "healthy"),
        ("n4", "faulty"),
    ]
    cluster.record(cluster.cluster_health.inject("n9", 0, "faulty", "ann", cluster.now_s))
    assert cluster.unwell["n9", 0] == "faulty"


def test_a_nodes_verdict_does_not_wipe_its_gpus():
    cluster = Cluster()
    cluster.scrape(dcgm("n0", BROKEN))
    cluster.conditions(Ready="False")
    assert cluster.unwell == {("n0", None): "down", ("n0", 1): "faulty"}
    cluster.conditions(Ready="True", MemoryPressure="False")
    assert cluster.unwell == {("n0", 1): "faulty"}


def test_a_kernel_line_for_an_unknown_address_counts_for_the_node():
    cluster = Cluster(recover_s=0)
    cluster.scrape(dcgm("n0"))
    cluster.kernel(xid_line("a3", 48) + xid_line("ff", 79))
    assert cluster.unwell == {("n0", None): "faulty", ("n0", 3): "faulty"}
    cluster.kernel("")
    assert cluster.unwell == {}


def test_missing_data_is_unknown_and_changes_no_verdict():
    cluster = Cluster()
    cluster.scrape(dcgm("n0", BROKEN) + dcgm("n1") + dcgm("n2"))
    cluster.scrape(dcgm("n1", {3: dict.fromkeys(WELL, "NaN")}) + dcgm("n2"), for_s=3600)
    stale_gpus = cluster.cluster_health.stale_gpus(cluster.cluster_health.nodes, cluster.now_s)
    assert [(each.node, each.gpu, each.since_s) for each in stale_gpus] == [("n0", None, 15), ("n1", 3, 15)]
    assert len(cluster.events) == 1


def test_verdicts_follow_gpus_that_are_renumbered_and_the_missing_one_is_faulty():
    cluster = Cluster(recover_s=0)
    cluster.scrape(listing("n0", "abcd"))
    cluster.scrape(listing("n0", "acd", {"d": {CLOCKS: 0x40}}), for_s=90)
    assert cluster.unwell == {("n0", 1): "faulty", ("n0", 3): "throttled"}
    assert cluster.log["n0", 1].reasons == ("missing: the driver does not find a GPU",)
    cluster.scrape(listing("n0", "azcd"))  # it was replaced
    assert cluster.unwell == {}


def test_an_address_identifies_a_gpu_as_well_and_gives_the_order():
    cluster = Cluster()
    swapped = dcgm("n0", BROKEN).replace('gpu="1"', 'gpu="x"').replace('gpu="2"', 'gpu="1"')
    cluster.scrape(swapped.replace('gpu="x"', 'gpu="2"'))
    assert cluster.unwell == {("n0", 1): "faulty"}
    cluster.scrape(dcgm("n1"))
    cluster.scrape(dcgm("n1", gpus=3).replace(":A2:", ":A3:"))
    assert cluster.unwell == {("n0", 1): "faulty", ("n1", 2): "faulty"}


def test_a_node_that_is_first_seen_short_of_a_gpu_loses_its_last_unless_their_uuids_are_known():
    cluster = Cluster(recover_s=0)
    cluster.cluster_health.nodes["n1"].roster.set_uuids([f"GPU-{card}" for card in "abcd"])
    cluster.scrape(listing("n0", "acd") + listing("n1", "acd"))
    assert cluster.unwell == {("n0", 3): "faulty", ("n1", 1): "faulty"}
    cluster.restart()
    cluster.brief()
    cluster.scrape(listing("n0", "abcd") + listing("n1", "abcd"))
    assert cluster.unwell == {}


def test_a_source_that_has_only_ever_covered_some_gpus_and_gives_no_uuids_condemns_none():
    cluster = Cluster()
    cluster.scrape(dcgm("n0", gpus=2), for_s=600)
    assert cluster.events == []


def crashed(workers=2, is_advisory=False):
    run = gang(["n0"], workers=workers, devices=[Devices((2,), ("mlx5_1", "mlx5_2"))])
    return CrashedRun(run, 0, 0, is_advisory)


LINK_DOWNS = 'node_infiniband_link_downed_total{{device="mlx5_1",node="n0"}} {}\n'


@pytest.mark.parametrize(
    ("before", "during", "reason"),
    [
        (ports("n0", mlx5_1=4), ports("n0", mlx5_1=1), "NIC mlx5_1 port_active: no port is active"),
        (LINK_DOWNS.format(7), LINK_DOWNS.format(8), "NIC mlx5_1 link_downs: a port went down"),
    ],
)
def test_a_port_that_blinks_is_never_logged_but_explains_a_crash_of_workers_that_talk(before, during, reason):
    cluster = Cluster()
    for text in (before, during, before):
        cluster.scrape(text)
    health = cluster.cluster_health
    assert (cluster.events, health.fault_under(crashed(), 0).reasons) == (
        [],
        (f"node n0 had a fault: {reason}",),
    )
    assert not health.fault_under(crashed(workers=1), 0).drains


def test_a_fault_explains_only_a_run_that_it_began_under():
    cluster = Cluster(most_drained_nodes=0)
    cluster.scrape(dcgm("n0", BROKEN), for_s=600)
    health = cluster.cluster_health
    assert cluster.unwell == {("n0", 1): "throttled"}
    assert not health.fault_under(crashed(), 0).drains
    assert health.fault_under(crashed(is_advisory=True), 0).drains
    assert not health.fault_under(crashed(is_advisory=True), 100).drains


def test_a_restart_keeps_what_is_still_bad_and_clears_what_was_repaired():
    cluster = Cluster(most_drained_nodes=3)
    cluster.scrape(dcgm("n0", BROKEN) + dcgm("n1", BROKEN) + ports("n2", mlx5_0=1), for_s=90)
    cluster.record(cluster.cluster_health.inject("n1", 3, "throttled", "ann", cluster.now_s))
    before, cluster.events = cluster.unwell, []
    cluster.restart()
    cluster.brief()
    cluster.scrape(dcgm("n0", BROKEN) + dcgm("n1") + dcgm("n2"), for_s=3600)  # the NIC's exporter is silent
    assert [(event.node, event.gpu, event.health) for event in cluster.events] == [("n1", 1, "healthy")]
    assert cluster.unwell.keys() == before.keys() - {("n1", 1)}


def test_what_the_log_has_lost_is_said_again():
    cluster = Cluster()
    cluster.scrape(dcgm("n0", BROKEN))
    cluster.log.clear()
    cluster.brief(settled=False)
    assert cluster.unwell == {}
    cluster.brief()
    assert cluster.unwell == {("n0", 1): "faulty"}


def test_a_repair_ends_the_wait_but_not_what_readings_still_show():
    cluster = Cluster()
    cluster.scrape(dcgm("n0", {0: {DBE: 1}, 1: {DBE: 1}, 2: {XID: 79}}))
    cluster.scrape(dcgm("n0", {1: {DBE: 1}, 2: {XID: 45}}), for_s=150)
    cluster.record(cluster.cluster_health.repair("n0", None, cluster.now_s))
    assert cluster.unwell == {("n0", 1): "faulty"}


@pytest.mark.parametrize("seed", range(30))
def test_after_any_history_the_log_comes_to_the_truth(seed):
    rng, cluster = random.Random(seed), Cluster(most_out_s=300, most_drained_nodes=3)
    troubles = ({}, {}, {DBE: 1}, {CLOCKS: 0x40})

    def fleet():
        return {node: {gpu: rng.choice(troubles) for gpu in range(4)} for node in ("n0", "n1", "n2")}

    def text(truth):
        return "".join(dcgm(node, gpus) for node, gpus in truth.items())

    steps = (
        lambda: cluster.scrape(text(fleet()), for_s=rng.choice((15, 90, 400))),
        lambda: cluster.conditions(Ready=rng.choice(("True", "False"))),
        lambda: cluster.brief(settled=rng.random() < 0.5),
        cluster.restart,
        cluster.log.clear,
    )
    for _ in range(25):
        rng.choice(steps)()
    truth = fleet()
    for _ in range(3):
        cluster.brief()
        cluster.conditions(Ready="True")
        cluster.scrape(text(truth), for_s=450)
    assert cluster.unwell == {
        (node, gpu): "faulty" if DBE in fields else "throttled"
        for node, gpus in truth.items()
        for gpu, fields in gpus.items()
        if fields
    }
