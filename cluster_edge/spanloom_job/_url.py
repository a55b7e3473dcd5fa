"""Calls the checkpoint URL from background threads, so that training never waits for it."""

import http.client
import json
import logging
import threading
import time
import urllib.error
import urllib.request
from typing import Any

_POLL_WAIT_S = 20  # under the idle limit of most proxies
_ANSWER_WITHIN_S = 5
_RETRY_AFTER_S = 0.5
_GIVE_UP_AFTER_S = 120  # outlasts an edge's restart
_LAST_REPORT_S = 10
_TRANSIENT_ERRORS = (OSError, http.client.HTTPException, ValueError)

_logger = logging.getLogger("spanloom_job")
# The URL is a secret, and inside the cluster, so the environment's proxies are not for it.
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Listener:
    """Polls for the checkpoint request until it comes or the listener is closed, through any outage."""

    def __init__(self, url: str) -> None:
        self.requested = False
        self._url = f"{url}?wait_s={_POLL_WAIT_S}"
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._listen, name="spanloom-listener", daemon=True)

    def start(self) -> None:
        """Begins to poll, if it has not yet. From the first poll on, the edge sends no SIGTERM."""
        if self._thread.ident is None:
            self._thread.start()

    def close(self) -> None:
        self._closed.set()

    def _listen(self) -> None:
        reachable = True
        while not (self.requested or self._closed.is_set()):
            try:
                self.requested = (
                    _call(self._url, None, _POLL_WAIT_S + _ANSWER_WITHIN_S).get("requested") is True
                )
                reachable = True
            except _TRANSIENT_ERRORS as error:
                if reachable and not self._closed.is_set():
                    _logger.warning("cannot reach the checkpoint URL, and will keep trying: %s", error)
                reachable = False
                self._closed.wait(_RETRY_AFTER_S)


class Reporter:
    """Sends checkpoint reports in order, since a job resumes from the last path to arrive."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._unsent: dict[str, object] | None = None  # only the newest matters
        self._closed = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._send_reports, name="spanloom-reporter", daemon=True)
        self._thread.start()

    def send_later(self, saved: dict[str, object]) -> None:
        with self._changed:
            if not self._closed:
                self._unsent = saved
                self._changed.notify()

    def send_final(self, saved: dict[str, object]) -> None:
        with self._changed:
            self._unsent, self._closed = None, True
            self._changed.notify()
        self._thread.join()
        deadline_s = time.monotonic() + _GIVE_UP_AFTER_S
        while error := post(self._url, saved | {"final": True}):
            if is_refusal(error) or time.monotonic() > deadline_s:
                raise OSError(f"could not acknowledge checkpoint {saved['path']}: {error}") from error
            time.sleep(_RETRY_AFTER_S)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join(_LAST_REPORT_S)
        with self._changed:
            if lost := self._unsent:
                _logger.warning("could not report checkpoint %s", lost["path"])
            self._unsent = None

    def _send_reports(self) -> None:
        while saved := self._next_report():
            error = post(self._url, saved)
            if error and is_refusal(error):
                _logger.warning("the report of checkpoint %s was refused: %s", saved["path"], error)
            with self._changed:
                if self._unsent is saved and error and not is_refusal(error):
                    self._changed.wait(_RETRY_AFTER_S)
                elif self._unsent is saved:
                    self._unsent = None

    def _next_report(self) -> dict[str, object] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._unsent or self._closed)
            return self._unsent


def post(url: str, body: dict[str, object]) -> Exception | None:
    """Tries once, and returns the error if there is one."""
    try:
        _call(url, json.dumps(body).encode(), _ANSWER_WITHIN_S)
    except _TRANSIENT_ERRORS as error:
        return error
    return None


def _call(url: str, body: bytes | None, timeout_s: float) -> dict[str, Any]:
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    try:
        with _opener.open(request, timeout=timeout_s) as reply:
            return dict(json.load(reply))
    except urllib.error.HTTPError as error:
        error.close()
        raise


def is_refusal(error: Exception) -> bool:
    """Returns whether a retry is pointless. A 404 is retried: a restarted edge may not know the run yet."""
    return isinstance(error, urllib.error.HTTPError) and error.code in (400, 413)
