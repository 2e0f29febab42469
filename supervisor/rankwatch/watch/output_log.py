"""Read one attempt's output as a log."""

from __future__ import annotations

import threading
import time
from collections import deque
from typing import TYPE_CHECKING, Callable

from rankwatch.model import Verdict
from rankwatch.settings import Settings

if TYPE_CHECKING:
    from rankwatch.diagnose.logs import LiveLog, Signature

_SHARE = 0.2  # of one core
_BURST = 2.0  # seconds
_MOST_UNREAD = 2 << 20
_CHUNK_OVERHEAD = 100


def own_signatures(settings: Settings) -> list[Signature]:
    from rankwatch.diagnose.logs import parse_signatures

    return list(parse_signatures(settings.signatures, "signatures"))


class OutputLog:
    """`feed` runs on the relay's threads, so it must neither fail nor hold the job's output up.

    Past its share of the time it keeps only the newest output, and reads that once it has time again.
    """

    def __init__(self, settings: Settings, say: Callable[[str], None]) -> None:
        self._settings, self._say = settings, say
        self._log: LiveLog | None = None
        self._broken = False
        self._lock = threading.RLock()
        self._unread: deque[tuple[bytes, str]] = deque()
        self._unread_size = 0
        self._allowance = _BURST
        self._allowance_at = time.monotonic()

    def feed(self, data: bytes, stream: str) -> None:
        with self._lock:
            self._unread.append((data, stream))
            self._unread_size += len(data) + _CHUNK_OVERHEAD
            while self._unread_size > _MOST_UNREAD:
                self._take_oldest()
            now = time.monotonic()
            self._allowance = min(self._allowance + (now - self._allowance_at) * _SHARE, _BURST)
            self._allowance_at = now
            while self._unread and self._allowance > 0:
                began = time.thread_time()
                self._use(lambda log: log.feed(*self._take_oldest()))
                self._allowance -= time.thread_time() - began
                if self._broken:
                    return

    def verdict(self) -> Verdict | None:
        with self._lock:
            while self._unread and not self._broken:
                self._use(lambda log: log.feed(*self._take_oldest()))
            return self._use(lambda log: log.verdict())

    def _take_oldest(self) -> tuple[bytes, str]:
        data, stream = self._unread.popleft()
        self._unread_size -= len(data) + _CHUNK_OVERHEAD
        return data, stream

    def _use(self, action: Callable[[LiveLog], Verdict | None]) -> Verdict | None:
        with self._lock:
            if self._broken:
                return None
            try:
                if self._log is None:
                    from rankwatch.diagnose.logs import LiveLog

                    self._log = LiveLog(own_signatures(self._settings))
                return action(self._log)
            except Exception as error:
                self._broken = True
                self._say(f"the job's output is no longer read for errors; the job goes on: {error!r}")
                return None
