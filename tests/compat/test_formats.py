"""Every version opens the logs and snapshots of every format so far, and finds the same in them."""

import json
import re
from pathlib import Path
from typing import get_args

import msgspec
import pytest

from spanloom_gateway.audit.reports import state_at
from spanloom_gateway.audit.verify import verify
from spanloom_gateway.core.queries.jobs import job_page
from spanloom_gateway.fold.fold import Fold, decode_snapshot
from spanloom_gateway.fold.replay import read_whole_log
from spanloom_schemas.log.chain import Head
from spanloom_schemas.log.decisions import Decision
from spanloom_schemas.log.formats import ADDED
from spanloom_schemas.log.observations import Observation
from spanloom_schemas.log.packing import FORMAT_VERSION
from spanloom_schemas.log.saved_state import Saving
from tests.compat.vocabulary import vocabulary
from tests.support.invariants import check, fingerprint

HERE = Path(__file__).parent
FOLDERS = [HERE / f"format-{version}" for version in range(1, FORMAT_VERSION + 1)]
TAGS = {kind.__struct_config__.tag for kind in get_args(Decision | Observation)}

each_format = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


def lines_of(folder):
    return (folder / "log.jsonl").read_bytes().splitlines()


def expected_of(folder):
    return json.loads((folder / "expected.json").read_text())


def narrowed(found, expected):
    """As plain data, without the keys that a later version has added."""
    if isinstance(found, msgspec.Struct):
        found = json.loads(msgspec.json.encode(found))
    if isinstance(found, dict) and isinstance(expected, dict):
        return {key: narrowed(found[key], expected[key]) for key in found if key in expected}
    if isinstance(found, list) and isinstance(expected, list) and len(found) == len(expected):
        return list(map(narrowed, found, expected))
    return found


@each_format
def test_a_log_verifies_and_gives_the_same_records(folder):
    expected = expected_of(folder)
    assert verify(lines_of(folder)) == Head(expected["sequence"], expected["hash"])
    assert narrowed(state_at(lines_of(folder)), expected) == expected


@each_format
def test_a_snapshot_and_the_tail_give_the_same_records(folder):
    resumed, replayed = Fold(), Fold()
    resumed.resume(snapshot := decode_snapshot((folder / "snapshot").read_bytes()))
    check(resumed.state)
    for entry in read_whole_log(lines_of(folder)):
        replayed.apply(entry)
        if entry.sequence > resumed.sequence:
            resumed.apply(entry)
    expected = expected_of(folder)
    assert resumed.chain.head.hash == expected["hash"]
    assert narrowed(job_page(resumed.state, limit=100).jobs, expected["jobs"]) == expected["jobs"]
    if folder.name == "format-1":  # its snapshots lack what has been learnt of how jobs save
        for job in (*resumed.state.jobs.by_age, *replayed.state.jobs.by_age):
            job.saving = Saving(job.saving.answers)
            for run in job.runs:
                run.saved_path, run.saved_step, run.redone_s, run.overhead_s = None, None, None, 0
                run.is_unreported, run.last_step = False, None
    lacking = {} if snapshot.state.ledger else {"gpu_time": None}
    assert fingerprint(resumed.state) | lacking == fingerprint(replayed.state) | lacking
    assert resumed.state.tokens == replayed.state.tokens


def test_the_newest_format_holds_every_kind_of_event():
    """A new kind needs a new format, for an older gateway stops at a decision that it does not know."""
    bodies = [json.loads(line).get("body", {}) for line in lines_of(FOLDERS[-1])]
    assert {event["type"] for body in bodies for event in body.get("events", ())} == TAGS


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION))
def test_whatever_an_older_gateway_cannot_read_is_listed_under_a_later_format(version):
    known = set((HERE / f"format-{version}/vocabulary.txt").read_text().split())
    words = vocabulary(Decision | Observation)
    assert known - words.keys() == set(), "stored logs may hold these"
    new = [word for path, word in words.items() if path not in known]
    listed = {name for added_in, names in ADDED.items() if added_in > version for name in names}
    unreadable = {word.name for word in new if word.parent in {"", *known} and not word.is_skipped}
    assert unreadable - listed == set(), "list these in spanloom_schemas/log/formats.py"
    assert listed - {word.name for word in new} == set(), "these are misspelt, or not new"


def test_the_manual_names_only_real_events_and_the_schemas_describe_them_all():
    named = set(re.findall(r"`([a-z_.]+\.v[0-9]+)`", (HERE.parents[1] / "docs/log.md").read_text()))
    assert named
    assert named <= TAGS
    assert [kind for kind in get_args(Decision | Observation) if not kind.__doc__] == []
