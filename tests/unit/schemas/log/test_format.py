"""The stored format. Old logs depend on it: a test here that fails is not mended by changing the test."""

import hashlib
import json
import random

import pytest
from msgspec.structs import replace

from spanloom_schemas.log.chain import BrokenLogError, Chain
from spanloom_schemas.log.decisions import GangPlaced, JobCancelled
from spanloom_schemas.log.gang import AttemptId, Devices, PlacedPart, Placement
from spanloom_schemas.log.packing import MAX_MESSAGE_BYTES
from spanloom_schemas.log.records import Entry, decode_full_body, decode_public_body, decode_record
from spanloom_schemas.spec.job import MAX_WORKERS, ClusterOverride, SecretRef
from tests.support.log_builder import SUBJECTS, LogBuilder, submitted

PRIVATE = {
    "command": ("train", "hush-1"),
    "env": {"TOKEN": "hush-2", "KEY": SecretRef("hush-3", "key")},
    "template": {"note": ["hush-4", 1.5, None]},
    "per_cluster": {"a": ClusterOverride(env={"TOKEN": "hush-5"})},
}


def sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()


def handmade(sequence, chain_at_read, body, private="{}"):
    digest = sha256(f"record {chain_at_read}\n{body}")
    data = f'{{"hash":"{digest}","body":{body},"private":{private}}}'
    return Entry(sequence, SUBJECTS.decisions, data.encode()), digest


def test_a_log_made_by_hand_from_the_documented_rules_is_read():
    first = sha256(f"entry {'0' * 64} 1 spanloom.west.log.observations.a\nnot json")
    values = '{"salt":"00","command":["true"]}'
    body = (
        '{"format":1, "incarnation":1, "epoch":1, "read":1, "events":[{"type":"job.submitted.v1","at_s":1,'
        f'"actor":"admin","job":"j","spec":{{"name":"j","gpus":8}},"tenant":"t","seal":"{sha256(values)}"}}]}}'
    )
    entry, digest = handmade(2, first, body, f'{{"j":{values}}}')
    chain = Chain()
    chain.extend(Entry(1, SUBJECTS.observations("a"), b"not json"))
    _, read = chain.extend(entry)
    assert read.events[0].spec.command == ("true",)
    assert chain.head.hash == sha256(f"entry {first} 2 spanloom.west.log.decisions\n{digest}\n{body}")


def test_private_values_lie_outside_the_hashed_bytes_and_come_back():
    event = submitted("j", image="public", **PRIVATE)
    record = decode_record(LogBuilder().decide(event).data)
    assert b"hush" not in bytes(record.body)
    assert decode_public_body(record).events[0].spec == submitted("j", image="public").spec
    assert decode_full_body(record).events[0].spec == event.spec


def test_equal_private_values_get_different_seals():
    entry = LogBuilder().decide(submitted("j", **PRIVATE), submitted("k", **PRIVATE))
    first, second = decode_public_body(decode_record(entry.data)).events
    assert first.seal != second.seal


def test_a_job_with_nothing_private_has_no_seal():
    assert "private" not in json.loads(LogBuilder().decide(submitted("j")).data)


def test_a_record_is_checked_against_what_its_writer_had_read_and_not_what_came_since():
    log = LogBuilder()
    log.observe(b"landed meanwhile")
    log.decide(submitted("j"), read=1)
    assert log.chain.head.sequence == 3


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda entry: replace(entry, sequence=3), "is missing"),
        (lambda entry: replace(entry, data=entry.data.replace(b'"gpus":8', b'"gpus":9')), "hash is wrong"),
        (lambda entry: replace(entry, data=entry.data.replace(b"hush-1", b"other")), "match their seal"),
        (lambda entry: replace(entry, data=entry.data.replace(b'{"j":{', b'{"k":{')), "does not submit"),
        (lambda entry: replace(entry, data=entry.data.replace(b'"read":1', b'"read":2')), "cannot have read"),
        (lambda entry: replace(entry, data=entry.data.replace(b"ted.v1", b"ted.v2")), "does not know"),
        (lambda entry: replace(entry, data=entry.data.replace(b'"format":', b'"format":9')), "upgrade"),
        (lambda entry: replace(entry, data=entry.data[:-9]), "truncated"),
        (lambda entry: replace(entry, data=b"\x00\x01"), "decompressing"),
    ],
)
def test_a_bad_record_is_refused_and_leaves_the_chain_as_it_was(damage, cause):
    log = LogBuilder()
    head = log.chain.head
    with pytest.raises(BrokenLogError, match=f"record 2: .*{cause}"):
        log.chain.extend(damage(log.record(submitted("j", **PRIVATE))))
    assert log.chain.head == head


def test_a_changed_observation_breaks_the_next_record():
    log = LogBuilder()
    observed, decided = log.observe(b"true"), log.decide(JobCancelled(1.0, "admin", "j"))
    chain = Chain()
    chain.extend(log.entries[0])
    chain.extend(replace(observed, data=b"false"))
    with pytest.raises(BrokenLogError, match="record 3"):
        chain.extend(decided)


def test_the_largest_gang_fits_one_record_even_on_nodes_with_cloud_names():
    rng = random.Random(1)
    nodes = [f"gke-train-h100-pool-{rng.getrandbits(32):08x}-{rng.getrandbits(16):04x}" for _ in range(32768)]
    part = PlacedPart("a", list(range(MAX_WORKERS)), nodes, [0] * MAX_WORKERS)
    event = GangPlaced(1.0, AttemptId("j", 1, 1), Placement("H100", [Devices(tuple(range(8)))], [part]))
    entry = LogBuilder().decide(event)
    assert len(entry.data) <= MAX_MESSAGE_BYTES
    assert decode_full_body(decode_record(entry.data)).events == [event]
