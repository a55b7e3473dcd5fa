"""Times as people type them."""

import time

import pytest

from spanloom.cli.times import length_s, start_time_s, zoned_time_s

NOON_S = 1_896_091_200  # 2030-01-31T12:00Z


@pytest.mark.parametrize(
    "text",
    [
        "T12:00Z",
        " 12:00:00 UTC",
        " 13:00+01:00",
        "T07:00 -0500",
        " 13:00 Europe/Berlin",
        " 17:30 Asia/Kolkata",
    ],
)
def test_a_time_with_its_zone_is_read(text):
    assert start_time_s(f"2030-01-31{text}") == NOON_S


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("2030-01-31 12:00", "its zone"),
        ("2030-01-31 12:00 EST", "its zone"),
        ("2030-01-31 12:00 Etc/GMT+1", "its zone"),
        ("2030-01-31 12:00 ../../etc/passwd", "its zone"),
        ("2030-01-31 03:00 PM UTC", "its zone"),
        ("2030-01-31", "a date, a time and a zone"),
        ("01/02/2030 12:00Z", "a date, a time and a zone"),
        ("+8h", "a date, a time and a zone"),
        ("2030-02-30 12:00Z", "day"),
        ("2030-10-27 02:30 Europe/Berlin", "comes twice"),
        ("2030-03-31 02:30 Europe/Berlin", "is skipped"),
    ],
)
def test_one_that_is_ambiguous_or_does_not_exist_is_refused(text, words):
    with pytest.raises(ValueError, match=words):
        zoned_time_s(text)


def test_a_length_needs_its_unit(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 100)
    assert (length_s("1d1.5h"), start_time_s("now"), start_time_s("+2m")) == (91_800, 100, 220)
    with pytest.raises(ValueError, match="unit"):
        length_s("8")
