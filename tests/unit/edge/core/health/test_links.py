import random

from spanloom_edge.core.health.links import LinkTracker
from spanloom_schemas.spec.hardware import SpineLink
from spanloom_schemas.spec.telemetry import LinkSources, Prometheus, Telemetry

BUILT = SpineLink("b", 800, 50)


class Link:
    def __init__(self, *queried):
        sources = {"b": LinkSources(**dict.fromkeys(queried, "query"))}
        self.watch = LinkTracker(BUILT, Telemetry(Prometheus("http://localhost"), links=sources), 0)
        self.now_s, self.steps = 0, []

    def read(self, times=1, reserved_gbps=0, **values):
        for _ in range(times):
            self.now_s += 15
            before = self.watch.link
            self.watch.note_reserved(reserved_gbps, self.now_s)
            self.watch.observe(values, self.now_s)
            if self.watch.link != before:
                self.steps.append(self.watch.link)
        return self.watch.link


def test_a_link_with_no_sources_is_as_built():
    assert Link().read(times=100) == BUILT


def test_a_drop_counts_at_its_second_reading_and_recovery_must_last():
    link = Link("capacity_gbps")
    link.read(5, capacity_gbps=800)
    assert link.read(capacity_gbps=0) == link.read(2, capacity_gbps=800) == BUILT
    assert link.read(2, capacity_gbps=400).working_gbps == 400
    assert link.read(20, capacity_gbps=900).working_gbps == 400
    assert link.read(3, capacity_gbps=900) == BUILT


def test_a_flapping_link_makes_one_step():
    link = Link("capacity_gbps")
    for _ in range(100):
        link.read(3, capacity_gbps=0)
        link.read(3, capacity_gbps=800)
    assert [step.working_gbps for step in link.steps] == [0]


def test_a_day_of_noise_makes_few_steps():
    rng, link = random.Random(1), Link("outside_gbps", "latency_us", "ecn_per_s")
    for _ in range(5760):
        link.read(outside_gbps=rng.gauss(200, 10), latency_us=rng.gauss(55, 5), ecn_per_s=rng.uniform(0, 400))
    assert len(link.steps) <= 3
    assert abs(link.watch.link.outside_gbps - 200) < 40


def test_our_own_traffic_never_counts_as_outside_load():
    link = Link("load_gbps")
    assert link.read(5, reserved_gbps=600, load_gbps=590) == BUILT
    assert link.read(4, reserved_gbps=0, load_gbps=400) == BUILT  # the rate lags behind the job's end
    assert link.read(10, reserved_gbps=0, load_gbps=100).outside_gbps == 100


def test_latency_loss_and_marks_are_reported():
    link = Link("latency_us", "loss", "pfc_per_s").read(latency_us=400, loss=0.01, pfc_per_s=5000)
    assert link == SpineLink("b", 800, 400, loss=0.01, congested=True)


def test_a_link_is_stale_while_its_capacity_is_unread_and_keeps_its_last_figure():
    link = Link("capacity_gbps", "ecn_per_s")
    assert link.watch.link.stale
    assert not link.read(20, capacity_gbps=400).stale
    assert not link.read(8, ecn_per_s=0).stale
    assert link.read(ecn_per_s=0) == SpineLink("b", 800, 50, working_gbps=400, stale=True)


def test_an_injected_rate_only_ever_lowers():
    link = Link("capacity_gbps")
    link.watch.injected_gbps = 500
    assert link.read(3, capacity_gbps=800).working_gbps == 500
    assert link.read(3, capacity_gbps=100).working_gbps == 100
