import json
import random

import pytest

from spanloom_gateway.audit.verify import verify
from spanloom_schemas.errors import InputError
from spanloom_schemas.log.chain import BrokenLogError, Head
from tests.support.log_builder import LogBuilder, batch, inventory_report, submitted


@pytest.fixture
def log():
    log = LogBuilder()
    log.observe(batch(inventory_report("a")))
    log.observe(b"\xff\nnot json")
    log.decide(submitted("j", env={"TOKEN": "hush"}), read=2)
    log.observe(b"")
    log.observe(json.dumps(json.loads(batch(counter=2)), indent=1).encode())
    log.observe(batch(inventory_report("a"), counter=3))
    return log


def test_an_export_verifies_to_the_head_of_its_log(log):
    assert verify(log.export()) == log.chain.head


def test_events_are_plain_nested_json_and_the_rest_is_base64(log):
    lines = [json.loads(line) for line in log.export()]
    assert lines[1]["body"]["events"][0]["type"] == "inventory.reported.v1"
    assert lines[3]["body"]["events"][0]["spec"] == {"name": "j", "gpus": 8}
    assert [line["sequence"] for line in lines if "base64" in line] == [3, 5, 6]


def test_a_redacted_export_has_no_private_values_and_the_same_head(log):
    assert b"hush" in b"".join(log.export())
    redacted = log.export(redact=True)
    assert b"hush" not in b"".join(redacted)
    assert b"salt" not in b"".join(redacted)
    assert verify(redacted) == log.chain.head


@pytest.mark.parametrize("since", [0, 3])
def test_any_dropped_repeated_or_swapped_line_is_caught(log, since):
    lines = log.export(since)
    for at, line in enumerate(lines):
        before, after = lines[:at], lines[at + 1 :]
        damaged = [before + after, [*before, line, line, *after]]
        if after:
            damaged.append([*before, after[0], line, *after[1:]])
        for export in damaged:
            with pytest.raises(BrokenLogError):
                verify(export)


@pytest.mark.parametrize("since", [0, 3])
def test_any_edited_byte_is_caught_in_its_own_line(log, since):
    rng = random.Random(since)
    lines = log.export(since)
    for at, line in enumerate(lines):
        for place in range(len(line) - 1):
            byte = rng.choice([other for other in b"0123456789abcxyz" if other != line[place]])
            edited = line[:place] + bytes([byte]) + line[place + 1 :]
            if b'"base64"' in line and line[place + 1 : place + 2] == b"=":
                continue  # base64's spare bits say nothing
            with pytest.raises(BrokenLogError) as caught:
                verify([*lines[:at], edited, *lines[at + 1 :]])
            assert at == 0 or caught.value.sequence == since + at + 1


@pytest.mark.parametrize("added", [b'"note":1', b'"base64":"e30="', b'"private":{"k":{}}'])
@pytest.mark.parametrize("at", [1, 3])
def test_an_added_key_is_caught(log, at, added):
    lines = log.export(redact=True)
    lines[at] = b"{" + added + b"," + lines[at][1:]
    with pytest.raises(BrokenLogError, match=f"record {at + 1}"):
        verify(lines)


@pytest.mark.parametrize("since", range(1, 7))
def test_a_later_part_verifies_from_its_stated_predecessor(log, since):
    assert verify(log.export(since)) == log.chain.head


def test_exports_joined_end_to_end_verify_as_one(log):
    earlier = log.export()
    log.decide(submitted("k"))
    assert verify(earlier + log.export(since=len(earlier))) == log.chain.head


def test_saving_with_a_mark_crlf_and_blank_lines_changes_nothing(log):
    text = b"\xef\xbb\xbf" + b"\n".join(log.export()).replace(b"\n", b"\r\n")
    assert verify(text.splitlines(keepends=True)) == log.chain.head


@pytest.mark.parametrize("lines", [[], [b"\n"], [b"name: j\n"], [b'{"name": "j"}'], [b"\x89PNG\xff"]])
def test_what_is_no_export_is_bad_input(lines):
    with pytest.raises(InputError):
        verify(lines)


def test_a_noted_head_exposes_a_log_that_was_rewritten_whole(log):
    noted = Head(4, log.chain.hash_at(4))
    assert verify(log.export(), noted) == log.chain.head
    other = LogBuilder()
    with pytest.raises(BrokenLogError, match="record 2: it is missing"):
        verify(other.export(), noted)
    for name in "abcd":
        other.decide(submitted(name))
    with pytest.raises(BrokenLogError, match="record 4"):
        verify(other.export(), noted)
    with pytest.raises(InputError, match="begins after"):
        verify(log.export(since=5), noted)
