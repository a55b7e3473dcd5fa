"""The archive's files, and snapshots of the fold."""

import fcntl
import hashlib
import stat
import zlib

import pytest
from msgspec.structs import replace

from spanloom_gateway.audit.verify import verify
from spanloom_gateway.fold.archive import Archive, ArchiveBusyError
from spanloom_gateway.fold.fold import Fold, decode_snapshot, encode_snapshot, tip_of
from spanloom_schemas.log.chain import BrokenLogError, Head
from spanloom_schemas.log.decisions import JobCancelled, LogOpened, RegionConfigured
from spanloom_schemas.log.packing import FORMAT_VERSION
from spanloom_schemas.log.records import Body, Entry, encode_record, make_record
from spanloom_schemas.spec.region import RegionConfig
from tests.simulation.test_random_days import play_day
from tests.support.invariants import fingerprint
from tests.support.log_builder import SUBJECTS, LogBuilder, batch, submitted
from tests.support.played_log import PlayedLog


@pytest.fixture(scope="module")
def long_log():
    """Large enough for several files."""
    log = PlayedLog(play_day(0)[1].events)
    for number in range(30):
        noise = hashlib.shake_128(bytes([number])).hexdigest(50_000)
        log.decide(submitted(f"noisy{number}", env={"NOISE": noise}))
    return log


@pytest.fixture
def archive(long_log, tmp_path):
    return long_log.archived(tmp_path / "archive", at_a_time=7)


def test_an_archive_reads_as_one_export_and_only_its_owner_can_read_it(long_log, archive):
    reopened = Archive(archive.folder)
    assert len(reopened.starts()) >= 3
    assert verify(reopened.texts()) == reopened.head() == long_log.chain.head
    assert reopened.tip().matches_entry(long_log.entries[-1])
    for sequence in (1, *reopened.starts(), len(long_log.entries) - 1):
        assert reopened.head_before(sequence) == Head(sequence, long_log.chain.hash_at(sequence))
    assert {stat.S_IMODE(path.stat().st_mode) for path in archive.folder.iterdir()} == {0o600}


def test_a_missing_file_is_named_by_its_first_record(archive):
    sorted(archive.folder.glob("*.gz"))[1].rename(archive.folder / "elsewhere")
    with pytest.raises(BrokenLogError, match=r"record \d+: it is missing"):
        verify(archive.texts())


def test_a_lost_last_file_is_caught_by_a_noted_head(long_log, archive):
    max(archive.folder.glob("*.gz")).unlink()
    with pytest.raises(BrokenLogError, match="was noted"):
        verify(archive.texts(), long_log.chain.head)


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: b"junk", lambda data: data + b"junk"]
)
def test_a_damaged_file_is_named(archive, damage):
    path = max(archive.folder.glob("*.gz"))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(BrokenLogError, match=path.name):
        verify(archive.texts())


def test_a_writer_that_is_behind_or_locked_out_changes_nothing(tmp_path):
    log = LogBuilder()
    archive, rival = Archive(tmp_path), Archive(tmp_path)
    first = archive.append(archive.head(), log.entries)
    second = rival.append(first, [log.decide(submitted("a"))])
    with pytest.raises(ArchiveBusyError, match="has written"):
        archive.append(first, log.entries[1:])
    with (tmp_path / "lock").open("rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(ArchiveBusyError, match="is writing"):
            archive.append(second, [log.decide(submitted("b"))])
    assert verify(archive.texts()) == second


@pytest.mark.parametrize("seed", range(3))
def test_a_snapshot_and_the_tail_give_what_a_full_replay_gives(seed):
    log = PlayedLog(play_day(seed)[1].events)
    log.observe(b"malformed")
    log.observe(batch(counter=0), next(iter(log.folded().state.clusters)))
    log.decide(submitted("late"), read=3)
    fold = Fold(5)
    for entry in log.entries:
        fold.apply(entry)
        if entry.sequence % 9 == 0 or entry.sequence > len(log.entries) - 4:
            snapshot, fold = decode_snapshot(encode_snapshot(fold.save())), Fold(5)
            fold.resume(snapshot)
            assert tip_of(snapshot).matches_entry(entry)
    replayed = log.folded(5)
    assert fingerprint(fold.state) == fingerprint(replayed.state)
    assert replace(fold.save(), state=None) == replace(replayed.save(), state=None)
    assert (len(fold.set_aside), len(fold.repeated)) == (1, 1)


def test_a_snapshot_that_is_damaged_or_too_new_says_so(long_log):
    data = encode_snapshot(long_log.folded().save())
    for bad in (
        b"",
        data[:-1],
        data[:99] + bytes([data[99] ^ 1]) + data[100:],
        zlib.compress(b'{"format":1}'),
    ):
        with pytest.raises(ValueError, match="damaged"):
            decode_snapshot(bad)
    with pytest.raises(ValueError, match="has format 99"):
        decode_snapshot(zlib.compress(b'{"format":99}'))


def test_nothing_in_the_fold_grows_with_the_log(caplog):
    caplog.set_level("ERROR")
    fold = Fold(10)
    fold.apply(LogBuilder().entries[0])

    def size_after(numbers):
        for number in numbers:
            job = f"j{number}"
            events = [submitted(job), JobCancelled(1, "admin", job)]
            body = Body(1, 1, 1, fold.sequence, events, {job: {"traceparent": job}})
            record = encode_record(make_record(body, fold.chain.head.hash))
            fold.apply(Entry(fold.sequence + 1, SUBJECTS.decisions, record))
            for data in (b"malformed", *[batch(session=job)] * 2):
                fold.apply(Entry(fold.sequence + 1, SUBJECTS.observations("a"), data))
        return len(zlib.decompress(encode_snapshot(fold.save())))

    assert size_after(range(3000, 6000)) == pytest.approx(size_after(range(6000, 9000)), rel=0.01)


@pytest.mark.parametrize("max_finished_jobs", [0, None])
def test_a_key_that_the_writer_had_forgotten_submits_a_new_job_for_every_reader(max_finished_jobs):
    log = PlayedLog(
        [
            LogOpened(0, "log", 1, FORMAT_VERSION),
            RegionConfigured(0, "operator", RegionConfig("west", ("a",))),
        ]
    )
    for name in ("first", "second"):
        log.decide(replace(submitted(name), request_key="key"), JobCancelled(1, "admin", name))
    log.decide(*(replace(submitted(name), request_key="key") for name in ("third", "sent again")))
    jobs = log.folded(max_finished_jobs).state.jobs
    assert [job for job in jobs if jobs[job].outcome is None] == ["third"]
