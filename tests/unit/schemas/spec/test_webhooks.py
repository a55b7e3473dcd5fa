import base64

import pytest

from spanloom.daemon import read_webhooks
from spanloom_schemas.errors import InputError

KEY = f"whsec_{base64.b64encode(b'x' * 32).decode()}"
URL = "https://hooks.example.org/hidden"


def read(tmp_path, entry):
    (tmp_path / "hooks.yaml").write_text(f"webhooks:\n  - {entry}\n")
    return read_webhooks(tmp_path / "hooks.yaml")


def test_a_webhook_wants_every_event_and_does_not_print_its_secrets(tmp_path):
    (webhook,) = read(tmp_path, f"{{tenant: a, url: '{URL}', key: {KEY}}}")
    assert (webhook.signing_key, len(webhook.events)) == (b"x" * 32, 6)
    assert repr(webhook) == "Webhook(tenant='a')"


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        (f"{{tenant: a, url: '{URL}'}}", "'key' is missing"),
        (f"{{tenant: a, url: '{URL}', key: whsec_eHh4}}", "openssl rand"),
        (f"{{tenant: a, url: '{URL}', key: whsec_é}}", "openssl rand"),
        (f"{{tenant: a, url: 'https://example.org:hidden/', key: {KEY}}}", "http or https"),
        (f"{{tenant: a, url: example.org/hidden, key: {KEY}}}", "http or https"),
        (f"{{tenant: a, url: '{URL}', key: {KEY}, events: [ended]}}", "'ended'"),
        (f"{{tenant: a, url: '{URL}', key: {KEY}, events: []}}", "must not be empty"),
        (f"{{tenant: a, '{URL}': 1}}", "unknown key"),
        (f"{{tenant: a, url: '{URL}', key:{KEY}}}", "unknown key"),
        (URL, "a mapping"),
    ],
)
def test_an_error_names_the_line_and_the_cause_but_no_secret(tmp_path, entry, cause):
    with pytest.raises(InputError, match=cause) as raised:
        read(tmp_path, entry)
    assert "line 2" in str(raised.value)
    assert "hidden" not in str(raised.value)
    assert "eHh4" not in str(raised.value)
