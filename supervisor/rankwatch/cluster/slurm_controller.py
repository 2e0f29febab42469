"""Keep SLURM's latest word on the job at hand, on a thread of its own, since a busy controller can take minutes."""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Callable

from rankwatch.cluster import slurm_policy
from rankwatch.cluster.slurm import Slurm, SlurmError
from rankwatch.cluster.slurm_formats import JobStatus, WarningSignal, find_deletion

ANSWER_WAIT = 4.0  # the longest that the attempt loop waits for one

_DEFAULT_KILL_WAIT = 30.0
_INTERVAL = 300.0  # a limit can be changed while the job runs
_SECONDS_PER_TASK = 2.0  # so that a job of any size asks about once in this time


class Controller:
    def __init__(self, slurm: Slurm, on_answer: Callable[[], None]) -> None:
        self._slurm, self._on_answer = slurm, on_answer
        self.status: JobStatus | None = None
        self.error = ""  # of the latest question
        # Asked for only when the end is near.
        self.warning: WarningSignal | None = None
        self.kill_wait = _DEFAULT_KILL_WAIT
        self.failed_nodes: list[str] = []
        self.deletion: str | None = None  # in the job script, which a requeue would run again
        self._has_read_script = False
        self._asked = self._answered = 0
        self._closed = False
        self._changed = threading.Condition()
        self.refresh()
        threading.Thread(target=self._serve, name="slurm", daemon=True).start()

    def refresh(self) -> None:
        with self._changed:
            self._asked += 1
            self._changed.notify_all()

    @property
    def answered(self) -> bool:
        """Whether `status` or `error` is from after the last `refresh`."""
        return self._answered == self._asked

    def ask(self, timeout: float) -> JobStatus | None:
        """Wait for a fresh status."""
        self.refresh()
        with self._changed:
            return self.status if self._changed.wait_for(lambda: self.answered, timeout) and not self.error else None

    def close(self) -> None:
        self._closed = True
        self.refresh()

    def _serve(self) -> None:
        interval = max(_INTERVAL, self._slurm.tasks * _SECONDS_PER_TASK)
        while True:
            with self._changed:
                self._changed.wait_for(lambda: not self.answered, interval if self.status else interval / 10)
                asked = self._asked
            if self._closed:
                return
            self._query()
            with self._changed:
                self._answered = asked
                self._changed.notify_all()
            self._on_answer()

    def _query(self) -> None:
        try:
            status = self._slurm.status()
        except SlurmError as error:
            self.error = str(error)
            return
        with contextlib.suppress(SlurmError):
            # The first task decides on a requeue, which can come at any time.
            is_due = self._slurm.task_index == 0 or slurm_policy.is_near_limit(status, time.time())
            if status.batch and not self._has_read_script and is_due:
                self._has_read_script = True
                script = self._slurm.batch_script()
                self.warning, self.deletion = self._slurm.warning(script), find_deletion(script)
        with contextlib.suppress(SlurmError):
            if not status.running:
                self.kill_wait = self._slurm.kill_wait()
                self.failed_nodes = self._slurm.failed_nodes()
        self.status, self.error = status, ""
