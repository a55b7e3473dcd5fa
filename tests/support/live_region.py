"""A region under the real `spanloom up`, and plain calls to its API."""

import json
import urllib.request
from contextlib import contextmanager

from tests.support.nats import free_port
from tests.support.up import User, eventually


class LiveRegion:
    def __init__(self, user, port):
        self.user = user
        self.url = f"http://127.0.0.1:{port}"
        self.token = (user.home / "data/admin.token").read_text().strip()
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def call(self, method, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        headers = {"Authorization": f"Bearer {self.token}"}
        with self._opener.open(
            urllib.request.Request(self.url + path, data, headers, method=method)
        ) as reply:
            return json.load(reply)

    def submit(self, name, gpus, state="running", **spec):
        """Submits a job, and returns its id once it is in `state`."""
        job = self.call("POST", "/v1/jobs", {"name": name, "gpus": gpus} | spec)["id"]
        if state:
            self.wait_for(job, state)
        return job

    def roster(self, query="limit=1000"):
        """Returns the jobs of every page. A busy gateway ends a page early."""
        pages = [self.call("GET", f"/v1/roster?{query}")]
        while cursor := pages[-1]["next"]:
            pages.append(self.call("GET", f"/v1/roster?{query}&cursor={cursor}"))
        return [job for page in pages for job in page["jobs"]]

    def wait_for(self, job, state):
        eventually(lambda: self.call("GET", f"/v1/jobs/{job}")["state"] == state)

    def issue(self, holder, **grant):
        return self.call("POST", "/v1/tokens", {"holder": holder, "grants": [grant]})


@contextmanager
def live_region(home, region):
    user, port = User(home), free_port()
    try:
        user.up(user.write("region.json", region), "--data", "data", port=port)
        yield LiveRegion(user, port)
    finally:
        user.close()
