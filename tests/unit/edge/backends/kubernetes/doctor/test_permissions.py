"""The permissions that the doctor asks for, of an API server that allows only reading."""

import json

import pytest

from spanloom_edge.backends.kubernetes.doctor.permissions import check_permissions
from spanloom_schemas.spec.edge import Advertise, EdgeConfig


class ReadOnly:
    async def call(self, method, path, body):
        allowed = body["spec"]["resourceAttributes"]["verb"] in ("list", "watch")
        return json.dumps({"status": {"allowed": allowed}}).encode()


@pytest.mark.parametrize(("mode", "verdict"), [("observe", "ok"), ("paused", "failed"), ("active", "failed")])
async def test_only_an_edge_that_acts_needs_its_lease(mode, verdict):
    config = EdgeConfig("west", "hall", Advertise("edge"), mode, namespaces={"*": "jobs"})
    findings = await check_permissions(ReadOnly(), config, "edge")
    assert {finding.verdict for finding in findings} == {verdict}
    assert any("leases" in finding.message for finding in findings) == (verdict == "failed")
