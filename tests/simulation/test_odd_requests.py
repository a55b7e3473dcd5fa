"""Whatever is asked, it is refused with a cause or handled, evictions stop, and other tenants are served.

For more seeds: `python -m tests.support.odd_requests FIRST LAST`.
"""

import pytest

from tests.support.odd_requests import play


@pytest.mark.parametrize("seed", range(25))
def test_no_request_stops_the_region(seed):
    assert play(seed) > 0
