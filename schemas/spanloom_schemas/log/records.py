"""Keeps a job's private values out of the hashed bytes, so that a log can be redacted and still verify."""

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
from spanloom_schemas.values import Message

Sealed = JobSubmitted | ServiceUpdated


class _Private(Message, frozen=True):
    salt: str  # without one, a short command could be guessed from its digest
    command: tuple[str, ...] | None = None
    env: Environment = msgspec.field(default_factory=dict)
    template: dict[str, Any] | None = None
    roles: tuple[Role, ...] = ()
    per_cluster: dict[str, ClusterOverride] = msgspec.field(default_factory=dict)


class _PrivateChange(Message, frozen=True):
    salt: str
    change: JobChange


_private_decoder = msgspec.json.Decoder(_Private)
_change_decoder = msgspec.json.Decoder(_PrivateChange)


def key_of(event: Sealed) -> str:
    """Of its private values in a record, which may update one service twice."""
    return event.job if isinstance(event, JobSubmitted) else f"{event.job} {event.seal}"


def seal(event: Sealed) -> tuple[Sealed, bytes | None]:
    """The event with a digest in place of its private values, and the JSON that was digested, if any."""
    values: _Private | _PrivateChange
    public: Sealed
    if isinstance(event, ServiceUpdated):
        public = replace(event, change=JobChange(image=event.change.image))
        if public == event:
            return event, None
        values = _PrivateChange(secrets.token_hex(16), event.change)
    else:
        public, spec = _with_private(event, _Private(salt="")), event.spec
        if public == event:
            return event, None
        values = _Private(
            secrets.token_hex(16), spec.command, spec.env, spec.template, spec.roles, spec.per_cluster
        )
    private = msgspec.json.encode(values)
    return replace(public, seal=hashlib.sha256(private).hexdigest()), private


def unseal(event: Sealed, private: bytes) -> Sealed:
    """Raises ValueError unless these are the very bytes that were sealed."""
    if hashlib.sha256(private).hexdigest() != event.seal:
        raise ValueError(f"the private values of job {event.job} do not match their seal")
    if isinstance(event, ServiceUpdated):
        return replace(event, change=_change_decoder.decode(private).change)
    return _with_private(event, _private_decoder.decode(private))


def _with_private(event: JobSubmitted, private: _Private) -> JobSubmitted:
    spec = replace(
        event.spec,
        command=private.command,
        env=private.env,
        template=private.template,
        roles=private.roles,
        per_cluster=private.per_cluster,
    )
    return replace(event, spec=spec)


Hash = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]
TraceContext = dict[str, str]  # W3C headers, by name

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
    """Hashed parts stay raw, because no decoder and encoder promise to give the same bytes back."""

    hash: Hash
    body: Raw
    private: dict[str, Raw] = field(default_factory=dict)  # by job; redaction empties it


class _Versioned(Message, frozen=True):
    """All that every format of a body is sure to have."""

    format: int


_record_decoder = msgspec.json.Decoder(Record)
_version_decoder = msgspec.json.Decoder(_Versioned)
_body_decoder = msgspec.json.Decoder(Body)
_batch_decoder = msgspec.json.Decoder(ObservationBatch)


def record_hash(chain_at_read: str, body: Raw) -> str:
    return hashlib.sha256(f"record {chain_at_read}\n".encode() + body).hexdigest()


def make_record(body: Body, chain_at_read: str) -> Record:
    events: list[Decision] = []
    private: dict[str, Raw] = {}
    for event in body.events:
        if isinstance(event, Sealed):
            event, values = seal(event)
            if values:
                private[key_of(event)] = Raw(values)
        events.append(event)
    public = Raw(msgspec.json.encode(replace(body, events=events)))
    return Record(record_hash(chain_at_read, public), public, private)


def encode_record(record: Record) -> bytes:
    return pack(msgspec.json.encode(record))


def decode_record(data: bytes) -> Record:
    return _record_decoder.decode(unpack(data))


def decode_public_body(record: Record) -> Body:
    """Raises ValueError for a format or an event that this version does not know."""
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
    """The body with the private values merged back, unless they were redacted."""
    body = decode_public_body(record)
    if not record.private:
        return body
    unclaimed = dict(record.private)
    events = [
        unseal(event, bytes(unclaimed.pop(key_of(event))))
        if isinstance(event, Sealed) and key_of(event) in unclaimed
        else event
        for event in body.events
    ]
    if unclaimed:
        raise ValueError(f"it has private values for job {min(unclaimed)}, which it does not submit")
    return replace(body, events=events)


def decode_batch(entry: Entry) -> ObservationBatch:
    """Raises ValueError, which says why, if the entry is to be set aside."""
    subject = _OBSERVATIONS_SUBJECT.fullmatch(entry.subject)
    if not subject:
        raise ValueError("its subject names no cluster")
    try:
        # Decoded first, because msgspec does not check the UTF-8 in keys that it skips.
        batch = _batch_decoder.decode(entry.data.decode())
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None
    if not 1 <= batch.format <= FORMAT_VERSION:
        raise ValueError(f"it has format {batch.format}, but this Spanloom reads up to {FORMAT_VERSION}")
    for event in batch.events:
        if event.cluster != subject[1]:
            raise ValueError(f"it speaks for cluster {event.cluster}, but came from {subject[1]}")
    return batch
