"""The limits on requests, the warning about secrets, and the commands about tokens."""

import asyncio
import json
import re
import types

import pytest
from click.testing import CliRunner

from spanloom.cli import main
from spanloom.client import blocking
from spanloom_gateway.api.auth import limits
from spanloom_gateway.api.auth.authentication import AccessConfig
from spanloom_gateway.api.auth.authorization import Caller
from spanloom_gateway.api.routes.secret_warnings import secret_warnings
from spanloom_schemas.parsing.documents import parse_json
from spanloom_schemas.spec.access import Grant
from spanloom_schemas.spec.job import JobSpec
from tests.support.callers import issue, shared_gateway
from tests.support.manifests import pod, pytorch_job
from tests.support.running_gateway import TOKEN


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now_s=0.0, monotonic=lambda: clock.now_s, perf_counter=lambda: 0)
    monkeypatch.setattr(limits, "time", clock)
    return clock


async def spanloom(gateway, token, *arguments, status=0):
    env = {"SPANLOOM_URL": f"http://127.0.0.1:{gateway.port}", "SPANLOOM_TOKEN": token}
    result = await asyncio.to_thread(CliRunner().invoke, main, arguments, env=env)
    assert result.exit_code == status, result.output
    return result


def test_two_thousand_requests_a_second_pass_even_in_bursts(clock):
    mia = Caller("mia", (Grant("member", "zebra"),))
    meter = limits.Meter(limits.Limits(AccessConfig("").max_requests_per_s).of_caller(mia))
    for clock.now_s in range(5):
        for _ in range(2000):
            meter.count_request()


async def test_a_tenants_members_share_a_rate_that_holds_up_nobody_else(nats_server, clock, monkeypatch):
    async with shared_gateway(nats_server.url, {"max_requests_per_s": 2}) as gateway:
        zoe, zed = await issue(gateway, "zoe", "zebra"), await issue(gateway, "zed", "zebra")
        mia = await issue(gateway, "mia", "research")
        callers = [zoe, zed, zoe, zed, zoe, zed, mia, *[{}] * 5]
        statuses = [(await gateway.call("GET", "/v1/jobs", **headers))[0] for headers in callers]
        assert statuses == [200] * 4 + [429] * 2 + [200] * 6
        async with gateway.http.get("/v1/jobs", headers=zoe) as refusal:
            assert refusal.headers["Retry-After"] == "1"
            assert (await refusal.json())["detail"] == "tenant zebra may send 2 requests a second at most"

        def sleep(seconds):
            clock.now_s += seconds

        monkeypatch.setattr(blocking, "time", types.SimpleNamespace(sleep=sleep))
        answer = await spanloom(gateway, zoe["Authorization"].split()[1], "whoami")
        assert answer.stdout == "zoe: member of zebra\n"


async def test_a_token_is_created_used_listed_and_revoked_from_the_command_line(nats_server, tmp_path):
    job = {"name": "[red]j", "gpus": 8, "env": {"HF_TOKEN": "a-literal-one", "\x1b[2J_TOKEN": "another-one"}}
    (file := tmp_path / "job.json").write_text(json.dumps(job))
    async with shared_gateway(nats_server.url) as gateway:
        created = await spanloom(gateway, TOKEN, "token", "create", "zoe", "--member=zebra", "--days=1")
        zoe = created.stdout.strip()
        planned = await spanloom(gateway, zoe, "plan", str(file))
        submitted = await spanloom(gateway, zoe, "submit", str(file), "--json")
        assert json.loads(submitted.stdout)["submitted_by"] == "zoe"
        for stderr in (planned.stderr, submitted.stderr):
            assert stderr.count("looks like a secret") == 2
            assert ("env.HF_TOKEN" in stderr, "a-literal-one" in stderr, "\x1b" in stderr) == (
                True,
                False,
                False,
            )
        assert "[red]j" in (await spanloom(gateway, zoe, "jobs")).stdout
        assert "needs the role auditor" in (await spanloom(gateway, zoe, "token", "list", status=1)).stderr
        token_id, holder = (
            (await spanloom(gateway, TOKEN, "token", "list")).stdout.splitlines()[1].split()[:2]
        )
        assert holder == "zoe"
        await spanloom(gateway, TOKEN, "token", "revoke", token_id)
        assert "revoked" in (await spanloom(gateway, zoe, "jobs", status=1)).stderr
        for mistake, status in [(["x"], 2), (["a b", "--admin"], 2), (["x", "--member=zebr"], 1)]:
            await spanloom(gateway, TOKEN, "token", "create", *mistake, status=status)


async def test_a_literal_secret_in_a_manifest_draws_a_warning(nats_server, tmp_path):
    manifest = pytorch_job(pod(), pod(env=[{"name": "HF_TOKEN", "value": "a-literal-one"}]))
    (file := tmp_path / "job.json").write_text(json.dumps(manifest))
    async with shared_gateway(nats_server.url) as gateway:
        for command in ("plan", "submit"):
            stderr = (await spanloom(gateway, TOKEN, command, str(file), "--tenant=zebra")).stderr
            assert re.search(r"'roles\[1\].*env\[\d+\].value' looks like a secret", stderr)


def warnings_of(**keys):
    return secret_warnings(parse_json(json.dumps({"name": "j", "gpus": 1} | keys).encode(), JobSpec))


@pytest.mark.parametrize(
    ("keys", "place"),
    [
        ({"env": {"WANDB_API_KEY": "0123abcd"}}, "env.WANDB_API_KEY"),
        ({"env": {"PGPASSWORD": "open sesame"}}, "env.PGPASSWORD"),
        ({"env": {"A": "hf_" + "x" * 34}}, "env.A"),
        ({"env": {"DB": "postgres://me:mine@db/x"}}, "env.DB"),
        ({"command": ["train", "--token", "abcdefgh"]}, "command[2]"),
        ({"command": ["sh", "-c", "cd x; HF_TOKEN='abcdefgh' train"]}, "command[2]"),
        ({"per_cluster": {"a": {"env": {"SECRET": "abcdefgh"}}}}, "per_cluster.a.env.SECRET"),
        ({"template": {"env": [{"name": "MY_TOKEN", "value": "abcdefgh"}]}}, "template.env[0].value"),
    ],
)
def test_a_literal_that_looks_like_a_secret_is_named_by_its_place(keys, place):
    (warning,) = warnings_of(**keys)
    assert warning.startswith(f"'{place}' looks like a secret")


def test_references_and_ordinary_settings_draw_no_warning():
    env = {"HF_TOKEN": {"secret": "the-hub-secret", "key": "token"}, "TOKENIZER": "llama-3-8b"}
    env |= {
        "MAX_TOKENS": "1000000",
        "TOKEN_FILE": "token.txt",
        "EOS_TOKEN": "endoftext",
        "API_KEY": "/run/key",
    }
    command = ["sh", "-c", "train --token=$HF_TOKEN https://me:$PASSWORD@host/x", "--use-token", "--verbose"]
    assert warnings_of(env=env, command=command) == []
