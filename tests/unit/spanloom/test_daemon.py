"""The services' own logs. Each case is a process, since logging is set up once."""

import json
import os
import subprocess
import sys

SERVICE = """
import logging
from opentelemetry import trace
from spanloom.daemon import log_to_stderr

log_to_stderr(as_json=True)
own = logging.getLogger("spanloom_gateway.part")
logging.getLogger("a_library").debug("Authorization: hush")
with trace.use_span(trace.NonRecordingSpan(trace.SpanContext(10, 11, False))):
    own.debug("job %s\\nplaced", "j1", extra={"job": "j1"})
own.error("it failed", exc_info=ValueError("the cause"))
"""


def stderr_at(level):
    environment = os.environ | {"SPANLOOM_LOG_LEVEL": level}
    return subprocess.run(
        [sys.executable, "-c", SERVICE], env=environment, capture_output=True, text=True
    ).stderr


def test_each_record_is_one_object_with_its_fields_and_libraries_stay_quiet():
    placed, failed = map(json.loads, stderr_at("DEBUG").splitlines())
    assert placed | {"at_s": 0} == {
        "at_s": 0,
        "level": "DEBUG",
        "from": "spanloom_gateway.part",
        "message": "job j1\nplaced",
        "job": "j1",
        "trace_id": f"{10:032x}",
        "span_id": f"{11:016x}",
    }
    assert (failed["message"], failed["exception"]) == ("it failed", "ValueError: the cause")


def test_the_default_level_leaves_out_debug_lines_and_a_wrong_one_is_named():
    assert len(stderr_at("").splitlines()) == 1
    assert "SPANLOOM_LOG_LEVEL: expected one of debug, info" in stderr_at("loud")
