"""A service under `spanloom up`, with real replicas and a steady client."""

import ssl

from tests.support.kube import Api
from tests.support.nats import free_port
from tests.support.serving import play_a_day
from tests.support.up import TWO_HALLS, User


def test_no_request_fails_through_a_surge_a_rolling_update_and_a_scale_down(tmp_path):
    user, port = User(tmp_path), free_port()
    try:
        user.up(user.write("region.json", TWO_HALLS), "--data", "data", port=port)
        token = (tmp_path / "data/admin.token").read_text().strip()
        play_a_day(Api(f"http://127.0.0.1:{port}", ssl.create_default_context(), token), tmp_path)
    finally:
        user.close()
