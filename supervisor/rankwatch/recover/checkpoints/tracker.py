"""Follow the job's saves, and check each on a thread of its own, so that a restart finds the work done."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Callable

from rankwatch.feature import Job
from rankwatch.model import Json
from rankwatch.probe import keep
from rankwatch.recover.checkpoints.catalog import Catalog
from rankwatch.recover.checkpoints.ledger import Burst, Ledger
from rankwatch.recover.checkpoints.record import Checkpoint, Grade
from rankwatch.watch.state import Event

_LOOK_INTERVAL = 0.5
_MOST_WAITING = 1024
_MOST_COPIES = 100_000
# Features hear of every checkpoint. After this many in quick succession, the journal keeps only one now and then.
_JOURNALLED_IN_A_ROW = 100
_JOURNAL_INTERVAL = 30.0


class Tracker:
    def __init__(self, job: Job, catalog: Catalog, memory: Json) -> None:
        self.ledger = Ledger("")
        self._job, self._catalog, self._memory = job, catalog, memory
        self._base_step = 0
        self._looked_at = 0.0
        self._new_copies: deque[tuple[str, int]] = deque(maxlen=_MOST_COPIES)
        self._tasks: deque[Callable[[], object]] = deque(maxlen=_MOST_WAITING)
        self._lock = threading.RLock()  # of the catalog, and of the fields below
        self._wake = threading.Event()
        self._thread: threading.Thread | None = None
        self._closed = False
        self._copies: dict[str, int] = {}  # the probe's, with the moment at which each was kept
        self._whole: dict[str, tuple[float, bool]] = {}  # by burst: the state that was looked at, and the finding
        self._announced: deque[str] = deque(maxlen=64)
        self._allowance = (float(_JOURNALLED_IN_A_ROW), 0.0)
        self._failed = False

    def start_attempt(self, base_step: int) -> None:
        self.ledger = Ledger(f"{time.time():.3f}")
        self._base_step = base_step
        self._new_copies = deque(((copy, -1) for copy, _ in self._new_copies), maxlen=_MOST_COPIES)
        self._tasks.append(lambda: self._copies.update(dict.fromkeys(self._copies, -1)))

    def on_save(self, event: Event) -> None:
        if event["op"] == "kept":
            self._new_copies.append((event["copy"], event["moment"]))
            return
        self.ledger.apply(event)
        if event["op"] == "moved" and not keep.is_temporary(event["source"]):
            self.later(partial(self._catalog.rename, event["source"], event["path"]))
        if event["op"] != "begin":
            self.look_soon(event["at"])

    def look_soon(self, now: float) -> None:
        """At once, unless saves come so fast that the next tick is soon enough."""
        if now - self._looked_at > _LOOK_INTERVAL:
            self.look()

    def look(self, unfinished_too: bool = False) -> None:
        bursts = self.ledger.take_changed(unfinished_too)
        if bursts:
            self._looked_at = time.monotonic()
            copies = [self._new_copies.popleft() for _ in range(len(self._new_copies))]
            healthy = self._job.attempt.fault_at is None
            self.later(partial(self._examine, bursts, copies, self._base_step, healthy))

    def more_to_come(self, burst: Burst) -> bool:
        """Whether a save that has paused has further files to write, as far as is known by now."""
        self.look()
        return self._whole.get(burst.name) != (burst.touched_at, True)

    def later(self, task: Callable[[], object]) -> None:
        self._tasks.append(task)
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="checkpoints", daemon=True)
            self._thread.start()
        self._wake.set()

    @contextmanager
    def caught_up(self) -> Iterator[Catalog]:
        """The catalog, with everything in it that the ranks have reported."""
        with self._lock:
            self.look(unfinished_too=True)
            self._run_tasks()
            try:
                yield self._catalog
            finally:
                self._remember()

    def close(self, discard_copies: bool) -> None:
        with self._lock:
            self._run_tasks()  # they hold copies that are not yet on the list
            self._closed = True
            if discard_copies:
                for copy in (*self._copies, *(copy for copy, _ in self._new_copies)):
                    keep.discard(copy)
        self._wake.set()

    def note_unreported_copies(self) -> None:
        """A rank can die between making a copy and saying so."""
        for entry in self._catalog.latest_of_each_family():
            for path, signature in (*entry.members.items(), *entry.companions.items()):
                copy = self._catalog.shelf.locate(path, signature)
                if copy and copy != path:
                    self._copies.setdefault(copy, -1)

    def _serve(self) -> None:
        while self._wake.wait() and not self._closed:
            self._wake.clear()
            with self._lock:
                if self._tasks and not self._closed:
                    self._run_tasks()
                    self._remember()

    def _run_tasks(self) -> None:
        while self._tasks:
            try:
                self._tasks.popleft()()
            except Exception as error:  # with the feature turned off, a restart would begin at step 0
                import traceback

                if not self._failed:
                    self._job.emit("feature_error", feature="Resume", traceback=traceback.format_exc())
                    self._job.say(f"a checkpoint could not be checked; the job goes on: {error!r}")
                self._failed = True

    def _remember(self) -> None:
        self._memory["catalog"] = self._catalog.to_json()

    def _examine(self, bursts: list[Burst], copies: list[tuple[str, int]], base_step: int, healthy: bool) -> None:
        self._copies.update(copies)
        safe_until = None
        for burst in bursts:
            self._whole[burst.name] = (burst.touched_at, True)  # if the look fails, nobody is to wait for it
            found = self._catalog.add_burst(burst, base_step)
            whole = self._is_whole(found)
            self._whole[burst.name] = (burst.touched_at, whole)
            if found and burst.closed and not any(entry.problem for entry in found):
                safe_until = burst.moment
            if healthy and burst.name not in self._announced and (whole or burst.closed):
                self._announce(found, burst)
        self._whole = dict(list(self._whole.items())[-64:])
        if healthy and safe_until is not None:
            self._release(safe_until)
        while len(self._copies) > _MOST_COPIES:
            del self._copies[next(iter(self._copies))]

    def _is_whole(self, found: list[Checkpoint]) -> bool:
        if not found or any(entry.problem for entry in found):
            return False
        if any(entry.full for entry in found):
            return True
        # Weights: all that this script ever saves, or the first of several files.
        return all(entry.family in self._catalog.shapes for entry in found)

    def _announce(self, found: list[Checkpoint], burst: Burst) -> None:
        best = next(iter(self._catalog.ranked()), None)
        if best is None or not any(entry is best for entry in found):
            return
        self._announced.append(burst.name)
        facts = {"path": best.path, "steps": best.steps, "global_step": best.step, "full": best.full}
        facts["resumable"] = best.grade != Grade.WEIGHTS or bool(self._job.settings.resume_arg)
        # The check can come seconds after the save.
        facts["saved_t"] = time.time() - (time.monotonic() - burst.touched_at)
        self._job.emit("checkpoint", **facts, **({} if self._may_journal(burst.began_at) else {"unrecorded": True}))

    def _may_journal(self, now: float) -> bool:
        left, since = self._allowance
        left = min(left + (now - since) / _JOURNAL_INTERVAL, _JOURNALLED_IN_A_ROW)
        if left >= 1:
            self._allowance = (left - 1, now)
        return left >= 1

    def _release(self, moment: int) -> None:
        """Training has gone on after a good save at `moment`, so what that save replaced is no longer needed."""
        catalog = self._catalog
        needed = {
            keep.kept_name(path, signature)
            for entry in (
                *catalog.latest_of_each_family(closed_only=True),
                *[entry for entry in catalog.ranked() if entry.closed][:1],
                *catalog.latest_of_each_family(),
            )
            for path, signature in (*entry.members.items(), *entry.companions.items())
        }
        for copy, kept_at in list(self._copies.items()):
            if kept_at <= moment and copy.rpartition("/")[2] not in needed:
                keep.discard(copy)
                del self._copies[copy]
