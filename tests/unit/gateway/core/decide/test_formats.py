"""A log that is not finalised takes nothing that an older gateway could not read."""

import pytest

from spanloom_gateway.core.commands import Finalise, RefusedError
from spanloom_schemas.log import formats
from tests.support.regions import ACTOR, region
from tests.support.scripted import ScriptedCore


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("job.submitted.v1", {}),
        ("JobSpec.priority", {"priority": 3}),
        ("JobSpec.kind=slice", {"kind": "slice"}),
        ("ClusterOverride.env", {"per_cluster": {"a": {"env": {"KEY": "value"}}}}),
    ],
)
def test_a_newer_tag_key_or_value_is_refused_until_the_log_is_finalised(monkeypatch, name, keys):
    monkeypatch.setitem(formats.ADDED, 2, {name})
    core = ScriptedCore(region(a=[2]), log_format=1)
    with pytest.raises(RefusedError, match=f"^{name} needs format 2 .* run `spanloom finalise`"):
        core.submit("new", 8, **keys)
    if keys:
        core.submit("plain", 8, env={"priority": "JobSpec.priority"})
    core.do(Finalise(ACTOR, 2))
    core.submit("new", 8, **keys)
    assert core.attempt("new")
