"""Encodes and decodes the log's entries. Stored logs depend on every field; docs/log.md describes them.

A job's private values are sealed: the hashed body holds only their salted digest, so that a log can be
redacted and still verify.
"""

import hashlib
import re
import secrets
from functools import lru_cache
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct, field
from msgspec.structs import replace

from spanloom_schemas.log.decisions import Decision, JobSubmitted, ServiceUpdated
from spanloom_schemas.log.observations import ObservationBatch
from spanloom_schemas.log.packing import FORMAT_VERSION, pack, unpack
from spanloom_schemas.spec.job import ClusterOverride, Environment, JobChange, Role
from spanloom_schemas.values import Message, TraceContext

Hash = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]
Sealed = JobSubmitted | ServiceUpdated  # the events that have private values


# Neither a region's name nor a cluster's holds a dot.
_DECISIONS_SUBJECT = re.compile(r"spanloom\.[^.]+\.log\.decisions")
_OBSERVATIONS_SUBJECT = re.compile(r"spanloom\.[^.]+\.log\.observations\.([^.]+)")


class Entry(Struct, frozen=True, gc=False):
    """One message of the stream, as stored: a record of decisions, or whatever an edge sent."""

    sequence: int
    subject: str
    data: bytes

    @property
    def holds_decisions(self) -> bool:
        return _is_for_decisions(self.subject)


@lru_cache
def _is_for_decisions(subject: str) -> bool:
    return _DECISIONS_SUBJECT.fullmatch(subject) is not None


class Body(Message, frozen=True):
    """Decisions that commit together."""

    format: int
    incarnation: int
    epoch: int  # rises each time a gateway takes the fence
    read: int  # the last sequence that the writer had applied
    events: list[Decision]
    traces: dict[str, TraceContext] = field(default_factory=dict)  # by job


class Record(Message, frozen=True):
    """A body with its hash. Hashed parts stay raw, because encoding them again may give other bytes."""

    hash: Hash
    body: Raw
    private: dict[str, Raw] = field(default_factory=dict)  # by job; redaction empties it


class _Versioned(Message, frozen=True):
    """The one field that a body has in every format."""

    format: int


class _PrivateSpec(Message, frozen=True):
    salt: str  # without one, a short command could be guessed from its digest
    command: tuple[str, ...] | None = None
    env: Environment = field(default_factory=dict)
    template: dict[str, Any] | None = None
    roles: tuple[Role, ...] = ()
    per_cluster: dict[str, ClusterOverride] = field(default_factory=dict)


class _PrivateChange(Message, frozen=True):
    salt: str
    change: JobChange


_NOTHING_PRIVATE = _PrivateSpec("")
_spec_decoder = msgspec.json.Decoder(_PrivateSpec)
_change_decoder = msgspec.json.Decoder(_PrivateChange)
_record_decoder = msgspec.json.Decoder(Record)
_version_decoder = msgspec.json.Decoder(_Versioned)
_body_decoder = msgspec.json.Decoder(Body)
_batch_decoder = msgspec.json.Decoder(ObservationBatch)


@lru_cache
def _cluster_of(subject: str) -> str | None:
    match = _OBSERVATIONS_SUBJECT.fullmatch(subject)
    return match[1] if match else None


def record_hash(chain_at_read: str, body: Raw) -> str:
    return hashlib.sha256(f"record {chain_at_read}\n".encode() + body).hexdigest()


def make_record(body: Body, chain_at_read: str) -> Record:
    """Returns the record of a body, with its private values sealed."""
    events: list[Decision] = []
    private: dict[str, Raw] = {}
    for event in body.events:
        if isinstance(event, Sealed):
            event, values = _seal(event)
            if values:
                private[_private_key(event)] = Raw(values)
        events.append(event)
    public = Raw(msgspec.json.encode(replace(body, events=events)))
    return Record(record_hash(chain_at_read, public), public, private)


def encode_record(record: Record) -> bytes:
    return pack(msgspec.json.encode(record))


def decode_record(data: bytes) -> Record:
    return _record_decoder.decode(unpack(data))


def decode_public_body(record: Record) -> Body:
    """Returns the body without private values. Raises ValueError for an unknown format or event."""
    try:
        body = _body_decoder.decode(record.body)
    except msgspec.ValidationError as error:
        _require_known(_version_decoder.decode(record.body).format)
        raise ValueError(f"it holds a decision that this Spanloom does not know: {error}") from None
    _require_known(body.format)
    return body


def _require_known(version: int) -> None:
    if not 1 <= version <= FORMAT_VERSION:
        raise ValueError(
            f"it has format {version}, but this Spanloom reads up to {FORMAT_VERSION}; upgrade Spanloom"
        )


def decode_full_body(record: Record) -> Body:
    """Returns the body with its private values merged back, unless they were redacted."""
    body = decode_public_body(record)
    if not record.private:
        return body
    unclaimed = dict(record.private)
    events = [
        _unseal(event, bytes(unclaimed.pop(_private_key(event))))
        if isinstance(event, Sealed) and _private_key(event) in unclaimed
        else event
        for event in body.events
    ]
    if unclaimed:
        raise ValueError(f"it has private values for job {min(unclaimed)}, which it does not submit")
    return replace(body, events=events)


def decode_batch(entry: Entry) -> ObservationBatch:
    """Returns an edge's observations. Raises ValueError with the reason if the entry must be set aside."""
    if (cluster := _cluster_of(entry.subject)) is None:
        raise ValueError("its subject names no cluster")
    try:
        # Decoded first, because msgspec does not check the UTF-8 in keys that it skips.
        batch = _batch_decoder.decode(entry.data.decode())
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None
    if not 1 <= batch.format <= FORMAT_VERSION:
        raise ValueError(f"it has format {batch.format}, but this Spanloom reads up to {FORMAT_VERSION}")
    for event in batch.events:
        if event.cluster != cluster:
            raise ValueError(f"it speaks for cluster {event.cluster}, but came from {cluster}")
    return batch


def _private_key(event: Sealed) -> str:
    """Returns the event's key in `Record.private`. One record may update a service twice."""
    return event.job if isinstance(event, JobSubmitted) else f"{event.job} {event.seal}"


def _seal(event: Sealed) -> tuple[Sealed, bytes | None]:
    """Returns the event with a digest in place of its private values, and the digested JSON, if any."""
    values: _PrivateSpec | _PrivateChange
    public: Sealed
    if isinstance(event, ServiceUpdated):
        public = replace(event, change=JobChange(image=event.change.image))
        if public == event:
            return event, None
        values = _PrivateChange(secrets.token_hex(16), event.change)
    else:
        values = _PrivateSpec("", *event.spec.private_values)
        if values == _NOTHING_PRIVATE:
            return event, None
        public, values = _with_private(event, _PrivateSpec("")), replace(values, salt=secrets.token_hex(16))
    private = msgspec.json.encode(values)
    return replace(public, seal=hashlib.sha256(private).hexdigest()), private


def _unseal(event: Sealed, private: bytes) -> Sealed:
    """Returns the event with its private values. Raises ValueError if they do not match its seal."""
    if hashlib.sha256(private).hexdigest() != event.seal:
        raise ValueError(f"the private values of job {event.job} do not match their seal")
    if isinstance(event, ServiceUpdated):
        return replace(event, change=_change_decoder.decode(private).change)
    return _with_private(event, _spec_decoder.decode(private))


def _with_private(event: JobSubmitted, private: _PrivateSpec) -> JobSubmitted:
    spec = replace(
        event.spec,
        command=private.command,
        env=private.env,
        template=private.template,
        roles=private.roles,
        per_cluster=private.per_cluster,
    )
    return replace(event, spec=spec)
