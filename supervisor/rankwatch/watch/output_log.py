"""Read one attempt's output as a log."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Callable

from rankwatch.model import Verdict
from rankwatch.settings import Settings

if TYPE_CHECKING:
    from rankwatch.diagnose.logs import LiveLog, Signature


def own_signatures(settings: Settings) -> list[Signature]:
    from rankwatch.diagnose.logs import parse_signatures

    return list(parse_signatures(settings.signatures, "signatures"))


class OutputLog:
    """`feed` runs on the relay's threads, so a fault here must never reach its caller."""

    def __init__(self, settings: Settings, say: Callable[[str], None]) -> None:
        self._settings, self._say = settings, say
        self._log: LiveLog | None = None
        self._broken = False
        self._lock = threading.Lock()

    def feed(self, data: bytes, stream: str) -> None:
        self._use(lambda log: log.feed(data, stream))

    def verdict(self) -> Verdict | None:
        return self._use(lambda log: log.verdict())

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
