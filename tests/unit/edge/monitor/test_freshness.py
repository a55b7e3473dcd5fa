import math

import pytest

from spanloom_edge.monitor.freshness import Freshness, lag_of
from spanloom_schemas.spec.telemetry import Prometheus, Source, Telemetry

TELEMETRY = Telemetry(Prometheus("http://prometheus"))


@pytest.mark.parametrize(
    ("source", "lag_s"),
    [
        (Source(series="{}"), 60),
        (Source(url="http://{node}"), 30),
        (Source(command=("ssh", "{node}"), format="nvidia-smi"), 0),
    ],
)
def test_a_source_is_awaited_until_a_read_begins_after_the_exit_and_its_lag(source, lag_s):
    freshness = Freshness(TELEMETRY, lag_of(source, TELEMETRY))
    freshness.read_s = {"n0": 1000 + lag_s, "n1": 999 + lag_s}
    assert not freshness.is_awaited(["n0"], 1000, 1001 + lag_s)
    assert freshness.is_awaited(["n0", "n1"], 1000, 1001 + lag_s)
    assert freshness.is_awaited(["n0"], math.inf, 1001 + lag_s)


def test_the_wait_is_bounded_and_a_source_that_was_not_working_is_not_awaited():
    freshness = Freshness(TELEMETRY, 60)
    freshness.read_s = {"n0": 999, "long dead": 800}
    assert [freshness.is_awaited(["n0"], 1000, now_s) for now_s in (1099, 1100)] == [True, False]
    assert not freshness.is_awaited(["long dead", "never read"], 1000, 1000)
