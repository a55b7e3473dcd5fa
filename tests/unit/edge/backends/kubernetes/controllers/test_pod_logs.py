"""Copying a pod's log goes on after a break with nothing lost or repeated."""

from spanloom_edge.backends.kubernetes.controllers.logs import Unstamper

STREAM = (
    b"2026-01-01T00:00:00.000000001Z one\n"
    b"2026-01-01T01:00:00.5+01:00 two\n"
    b"2026-01-01T00:00:00.500000000Z 2026-01-01T00:00:00Z same time\n"
    b"2026-01-01T00:00:00.499999000Z crossed\n"
    b"2026-01-01T00:00:00.500001000Z \n"
    b"unable to retrieve container logs for containerd://0123456789\n"
    b"2026-01-01T00:00:01Z open"
)


def test_a_break_at_any_byte_changes_nothing():
    for cut in range(len(STREAM) + 1):
        first = Unstamper(0, 0)
        stored = [piece for at in range(cut) for piece in first.feed(STREAM[at : at + 1])]
        last_ns = stored[-1][0] if stored else 0
        last_bytes = sum(len(data) for time_ns, data in stored if time_ns == last_ns)
        stored += Unstamper(last_ns, last_bytes).feed(STREAM)
        text = b"".join(data for _, data in stored)
        assert text == b"one\ntwo\n2026-01-01T00:00:00Z same time\ncrossed\n\nopen", cut
