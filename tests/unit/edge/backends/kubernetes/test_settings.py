"""`spanloom edge --kubernetes` with bad input. None of these gets as far as a connection."""

import json

import pytest

from spanloom_edge.backends.kubernetes.client.api import connect
from spanloom_schemas.errors import InputError
from spanloom_schemas.spec.edge import EdgeConfig
from tests.support.documents import parse_document

CONTEXT = {"current-context": "c", "contexts": [{"name": "c", "context": {"cluster": "c"}}]}


async def refusal(kubeconfig):
    with pytest.raises(InputError) as caught:
        async with connect(kubeconfig):
            pass
    return str(caught.value)


async def test_outside_a_pod_the_edge_needs_a_kubeconfig_and_takes_no_default(monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    assert "give --kubeconfig" in await refusal(None)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("token: [s3cret", "is not a usable kubeconfig"),
        ("[]", "is not a usable kubeconfig"),
        ("", "is not a usable kubeconfig"),
        (
            json.dumps(CONTEXT | {"clusters": [{"name": "c", "cluster": {"extensions": []}}]}),
            "names no server",
        ),
    ],
)
async def test_a_bad_kubeconfig_is_named_and_never_quoted(tmp_path, text, words):
    (tmp_path / "config").write_text(text)
    message = await refusal(tmp_path / "config")
    assert (str(tmp_path / "config") in message, words in message, "s3cret" in message) == (True, True, False)


def test_a_namespace_that_kubernetes_could_not_have_is_a_mistake_in_the_file():
    with pytest.raises(InputError, match=r"namespaces\.lab"):
        parse_document(
            "{region: w, cluster: a, advertise: {address: e}, namespaces: {lab: Lab/1}}", EdgeConfig
        )
