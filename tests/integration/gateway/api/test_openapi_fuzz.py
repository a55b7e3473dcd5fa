"""schemathesis against a gateway of the test's own. No real edge serves it, so no generated job runs."""

import asyncio
import os
import re
import sys

import pytest

from tests.support.callers import bearer, issue, shared_gateway
from tests.support.fuzzing import SEED, TIMES
from tests.support.running_gateway import TOKEN, ScriptedEdge

EXAMPLES = 5 * TIMES
# A 503 says that no edge answers. Real names take the requests past the first refusal.
CONFIG = """
[checks.not_a_server_error]
expected-statuses = ["2xx", "4xx", "503"]
[parameters]
"path.id" = "{job}"
"path.cluster" = "a"
"""


@pytest.mark.parametrize("role", ["admin", "member"])
async def test_no_generated_request_crashes_the_gateway_or_gets_an_undescribed_answer(
    nats_server, tmp_path, caplog, role
):
    async with shared_gateway(nats_server.url) as gateway, ScriptedEdge(nats_server.url) as edge:
        await edge.beat(reported=await edge.report())
        headers = bearer(TOKEN) if role == "admin" else await issue(gateway, "zoe", "zebra")
        (tmp_path / "schemathesis.toml").write_text(CONFIG.format(job=await gateway.submit(tenant="zebra")))
        # An admin has no tenant to default to, so only a member's jobs get as far as placement.
        chosen = "--exclude-path-regex=^/v1/(events|jobs$|plans)"
        if role == "member":
            chosen = "--include-path-regex=^/v1/(jobs$|plans)"
        run = await asyncio.create_subprocess_exec(
            *(
                sys.executable,
                "-m",
                "schemathesis.cli",
                "run",
                f"http://127.0.0.1:{gateway.port}/openapi.json",
            ),
            *(f"--header=Authorization: {headers['Authorization']}", chosen, "--phases=fuzzing"),
            "--checks=not_a_server_error,content_type_conformance,response_schema_conformance",
            *(f"--seed={SEED}", f"--max-examples={EXAMPLES}", "--suppress-health-check=all", "--no-color"),
            cwd=tmp_path,
            env=os.environ | {"NO_PROXY": "127.0.0.1"},
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        report = (await run.communicate())[0].decode()
        assert run.returncode == 0, report
        assert int(re.search(r"(\d+) generated", report)[1]) >= EXAMPLES, report
        assert not [each for each in caplog.records if each.exc_info and each.name.startswith("spanloom")]
        assert b"spanloom_decide_errors_total 0.0" in await gateway.get("/metrics")
