"""OIDC tokens, from an issuer that the test serves on loopback."""

import json
import time

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from spanloom_gateway.api.auth import oidc
from spanloom_gateway.api.auth.authorization import UnauthorizedError
from spanloom_gateway.runtime.process.errors import UnavailableError
from spanloom_schemas.errors import InputError
from spanloom_schemas.spec.access import Grant, GroupGrant, OidcConfig
from tests.support.callers import bearer, shared_gateway
from tests.support.documents import parse_document
from tests.support.running_gateway import eventually
from tests.support.web import serving

KEYS = {
    "one": (rsa.generate_private_key(65537, 2048), "RS256"),
    "two": (ec.generate_private_key(ec.SECP256R1()), "ES256"),
}
GRANTS = (GroupGrant("member", "zebra", group="stripes"), GroupGrant("auditor", group="compliance"))


@pytest.fixture
def provider():
    def public(name):
        key, algorithm = KEYS[name]
        return jwt.get_algorithm_by_name(algorithm).to_jwk(key.public_key(), as_dict=True) | {"kid": name}

    def answer(request):
        if server.instead:
            return server.instead
        if request.path == "/keys":
            return 200, json.dumps({"keys": [public(name) for name in server.published]}).encode()
        return 200, json.dumps({"issuer": server.url, "jwks_uri": f"{server.url}/keys"}).encode()

    with serving(answer) as server:
        server.published, server.instead = ["one"], None
        server.config = OidcConfig(server.url, "spanloom", GRANTS)
        yield server


def claims(provider, **changes):
    usual = {"iss": provider.url, "aud": "spanloom", "sub": "zoe", "groups": ["stripes", "choir"]}
    given = usual | {"exp": time.time() + 3600} | changes
    return {name: value for name, value in given.items() if value is not None}


def token(provider, key="one", kid=None, **changes):
    return jwt.encode(claims(provider, **changes), *KEYS[key], headers={"kid": kid or key})


async def test_groups_become_grants_and_the_log_names_the_person(nats_server, provider):
    async with shared_gateway(nats_server.url, {"oidc": provider.config}) as gateway:
        zoe = bearer(token(provider))
        record = await gateway.get(f"/v1/jobs/{await gateway.submit(headers=zoe)}")
        assert (record["tenant"], record["submitted_by"]) == ("zebra", "oidc:zoe")
        for headers, status in [
            (zoe, 403),
            (bearer(token(provider, groups="compliance")), 200),
            (bearer(token(provider, sub="admin", groups=None)), 403),
            (bearer(token(provider, aud="other")), 401),
        ]:
            assert (await gateway.call("GET", "/v1/audit/head", **headers))[0] == status


async def test_a_token_with_hundreds_of_groups_is_accepted(nats_server, provider):
    large = token(provider, groups=["compliance", *(f"{number:036}" for number in range(500))])
    assert len(large) > 20_000
    async with shared_gateway(nats_server.url, {"oidc": provider.config}) as gateway:
        assert (await gateway.call("GET", "/v1/audit/head", **bearer(large)))[0] == 200


async def test_a_token_that_is_wrong_in_any_way_is_refused_and_the_keys_are_read_once(provider):
    issuer, good = oidc.Issuer(provider.config), token(provider)
    assert (await issuer.identify(good)).grants == (Grant("member", "zebra"),)
    head, _, signature = good.split(".")
    for bad in [
        token(provider, iss=f"{provider.url}/other"),
        token(provider, aud=None),
        token(provider, exp=None),
        token(provider, exp=time.time() - 3600),
        token(provider, nbf=time.time() + 3600),
        token(provider, sub=None),
        token(provider, sub="two\nlines"),
        token(provider, sub="\ud800"),
        token(provider, groups={"stripes": True}),
        token(provider, key="two"),
        token(provider, key="two", kid="one"),
        jwt.encode(claims(provider), None, "none", headers={"kid": "one"}),
        jwt.encode(claims(provider), "k" * 32, "HS256", headers={"kid": "one"}),
        f"{head}.{token(provider, groups=['compliance']).split('.')[1]}.{signature}",
        "a.b.c",
        "..",
    ]:
        with pytest.raises(UnauthorizedError):
            await issuer.identify(bad)
    assert len(provider.requests) == 2


async def test_a_new_key_is_fetched_and_a_withdrawn_one_stops_working(provider, monkeypatch):
    monkeypatch.setattr(oidc, "_FETCH_EVERY_S", 0)
    issuer, old = oidc.Issuer(provider.config), token(provider)
    await issuer.identify(old)
    provider.published = ["two"]
    assert (await issuer.identify(token(provider, key="two"))).actor == "oidc:zoe"
    with pytest.raises(UnauthorizedError, match="does not publish"):
        await issuer.identify(old)


@pytest.mark.parametrize(
    "answer",
    [
        (500, b""),
        (200, b"<html>"),
        (200, b" " * 2**21),
        (200, b'{"issuer": "another", "jwks_uri": ""}'),
        (302, b"", ("Location", "/keys")),
    ],
    ids=["error", "not json", "huge", "another issuer", "redirect"],
)
async def test_known_keys_outlast_a_broken_issuer_but_a_new_gateway_must_wait(
    provider, monkeypatch, caplog, answer
):
    monkeypatch.setattr(oidc, "_FETCH_EVERY_S", 0)
    monkeypatch.setattr(oidc, "_KEYS_FRESH_S", 0)
    issuer = oidc.Issuer(provider.config)
    await issuer.identify(token(provider))
    provider.instead = answer

    async def has_failed_to_refresh():
        return "cannot read the keys" in caplog.text

    await issuer.identify(token(provider))
    await eventually(has_failed_to_refresh)
    monkeypatch.setattr(oidc, "_KEYS_FRESH_S", 3600)
    assert (await issuer.identify(token(provider, sub="zed"))).actor == "oidc:zed"
    with pytest.raises(UnavailableError):
        await oidc.Issuer(provider.config).identify(token(provider))


async def test_an_email_address_names_the_actor_only_if_it_is_verified(provider):
    issuer = oidc.Issuer(OidcConfig(provider.url, "spanloom", GRANTS, actor_claim="email"))
    assert (await issuer.identify(token(provider, email="z@example.org"))).actor == "oidc:z@example.org"
    with pytest.raises(UnauthorizedError, match="not verified"):
        await issuer.identify(token(provider, email="z@example.org", email_verified=False))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("{issuer: 'http://id.example.org', audience: a, grants: []}", "https://"),
        ("{issuer: 'https://id.example.org', audience: a, grants: [{group: g, role: member}]}", "a tenant"),
    ],
)
def test_an_unsafe_file_is_refused(text, complaint):
    with pytest.raises(InputError, match=complaint):
        parse_document(text, OidcConfig)
