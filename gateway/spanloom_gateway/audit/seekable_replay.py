"""A replay that can seek to any point of a log, forwards or backwards, and that keeps each job's story."""

import itertools
import zlib
from bisect import insort
from collections.abc import Callable, Iterable, Iterator

import msgspec

from spanloom_gateway.audit.story import StoryEntry, StoryRecorder
from spanloom_gateway.core.evolve.dispatch import evolve
from spanloom_gateway.fold.fold import Fold, decode_snapshot, encode_snapshot
from spanloom_gateway.fold.replay import until_time
from spanloom_schemas.log.records import Entry

EntriesAfter = Callable[[int], Iterator[Entry]]

_MAX_BOOKMARKS = 48
_MIN_EVENTS_APART = 4000
_EVENTS_PER_JOB = 4  # a bookmark's cost grows with the jobs, so many jobs make bookmarks rarer
_MAX_MOMENTS = 500  # per job: its submission and the latest ones are kept


class _Bookmark(msgspec.Struct, frozen=True, order=True):
    """A saved replay state. It follows a record of decisions, so nothing in it is later than `at_s`."""

    sequence: int
    at_s: float
    snapshot: bytes
    stories: bytes


_BEGINNING = _Bookmark(0, 0, b"", b"")


class SeekableReplay:
    """Seeks by restoring the nearest earlier bookmark, and replaying from there."""

    def __init__(self, max_finished_jobs: int) -> None:
        self._max_finished_jobs = max_finished_jobs
        self._bookmarks = [_BEGINNING]  # ascending
        self._next_bookmark_events = _MIN_EVENTS_APART
        self.fold = Fold(max_finished_jobs)
        self.stories: dict[str, list[StoryEntry]] = {}  # by job

    def go_to(self, sequence: int, entries_after: EntriesAfter) -> None:
        """Seeks to a sequence. If `entries_after` raises, a later call resumes where this one stopped."""
        bookmark = max(mark for mark in self._bookmarks if mark.sequence <= sequence)
        if not bookmark.sequence <= self.fold.sequence <= sequence:
            self._restore(bookmark)
        self._apply(itertools.islice(entries_after(self.fold.sequence), sequence - self.fold.sequence))

    def go_to_time(self, time_s: float, entries_after: EntriesAfter) -> None:
        bookmark, fold = max(mark for mark in self._bookmarks if mark.at_s <= time_s), self.fold
        # Observations after the last decision may be later than the time.
        if not (bookmark.sequence <= fold.sequence == fold.fence and fold.state.now_s <= time_s):
            self._restore(bookmark)
        self._apply(until_time(entries_after(self.fold.sequence), time_s))

    def _apply(self, entries: Iterable[Entry]) -> None:
        fold, state, recorder = self.fold, self.fold.state, StoryRecorder(self.fold.state)
        for entry in entries:
            for event in fold.admit(entry):
                evolve(state, event)
                for job, story_entry in recorder.entries_for(entry.sequence, event, state.jobs):
                    story = self.stories.setdefault(job, [])
                    story.append(story_entry)
                    if len(story) > _MAX_MOMENTS:
                        del story[1]
            state.attempts.changed.clear()  # only a live leader drains it
            if entry.holds_decisions and fold.events >= self._next_bookmark_events:
                self._add_bookmark()

    def _restore(self, bookmark: _Bookmark) -> None:
        self.fold, self.stories = Fold(self._max_finished_jobs), {}
        if bookmark is not _BEGINNING:
            self.fold.resume(decode_snapshot(bookmark.snapshot))
            self.stories = msgspec.json.decode(
                zlib.decompress(bookmark.stories), type=dict[str, list[StoryEntry]]
            )
        self._plan_bookmark()

    def _add_bookmark(self) -> None:
        fold = self.fold
        self._plan_bookmark()
        self.stories = {job: story for job, story in self.stories.items() if job in fold.state.jobs}
        stories = zlib.compress(msgspec.json.encode(self.stories), zlib.Z_BEST_SPEED)
        insort(
            self._bookmarks, _Bookmark(fold.sequence, fold.state.now_s, encode_snapshot(fold.save()), stories)
        )
        if len(self._bookmarks) > _MAX_BOOKMARKS:
            del self._bookmarks[min(range(1, len(self._bookmarks) - 1), key=self._bookmark_value)]

    def _plan_bookmark(self) -> None:
        apart = max(_MIN_EVENTS_APART, _EVENTS_PER_JOB * len(self.fold.state.jobs))
        self._next_bookmark_events = self.fold.events + apart

    def _bookmark_value(self, index: int) -> float:
        """Returns the gap that a bookmark fills over its distance, so that nearby ones are kept."""
        before, current, after = (mark.sequence for mark in self._bookmarks[index - 1 : index + 2])
        return (after - before) / (abs(current - self.fold.sequence) + 1)
