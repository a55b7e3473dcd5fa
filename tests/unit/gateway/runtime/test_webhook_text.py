import html

import pytest

from spanloom_gateway.runtime.webhooks.messages import _as_slack_text


@pytest.mark.parametrize("lead", range(6))
def test_long_text_is_cut_to_slacks_limit_between_whole_escapes(lead):
    words = "x" * lead + "<&>" * 1000
    text = _as_slack_text(words)
    assert 2995 < len(text) <= 3000
    assert text.endswith(";")
    assert words.startswith(html.unescape(text))
