"""Name the sample that failed to load or the DataLoader worker that died, and stop when a restart cannot help."""

from __future__ import annotations

import contextlib
import math
import re

from rankwatch.diagnose.sample_verdicts import Worker, blame_samples, blame_worker, fatal_signal, name_sample
from rankwatch.feature import Feature, Job
from rankwatch.model import Json, Verdict
from rankwatch.probe import data_ledger
from rankwatch.recover.plan import Plan
from rankwatch.text import printable
from rankwatch.watch.state import Event, Process

# What an error's text alone suggests, wrongly if a dataset raised it: a torn `.pt` sample, a dropped download.
_LESS_SPECIFIC = (
    "user_exception",
    "dataloader_error",
    "unknown",
    "checkpoint_corrupt",
    "peer_lost",
    "rendezvous_failed",
)
_MAY_BE_A_WORKER = ("user_exception", "dataloader_error", "dataloader_worker_died", "unknown")
_WORKERS_KEPT = 1024
_FAILURES_KEPT = 100
_SKIPS_SAID = 10

_DEAD_WORKER = re.compile(r"DataLoader worker \(pid(?:\(s\))? (\d+)[\d, ]*\)(?: is killed by signal: ([\w /-]+))?")


class BadSamples(Feature):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._workers: dict[int, Worker] = {}
        self._last_failure: dict[int, Event] = {}  # by pid: the latest error to leave a loader, caught or not
        if self._memory["skipped"]:  # by an earlier allocation, whose ledger went with it
            with contextlib.suppress(OSError):
                data_ledger.enter(str(job.probe_dir), self._memory["skipped"])

    @property
    def _memory(self) -> Json:
        memory: Json = self.job.memory.setdefault("samples", {"failed": [], "skipped": []})
        return memory

    def attempt_started(self) -> None:
        self._workers.clear()
        self._last_failure.clear()

    def on_event(self, event: Event) -> None:
        kind = event["kind"]
        if kind == "worker_sample":
            self._workers[event["pid"]] = Worker(event["pid"], event["worker"], event["owner"])
            if len(self._workers) > _WORKERS_KEPT:
                del self._workers[next(iter(self._workers))]
        elif kind == "gone" and event["pid"] in self._workers:
            self._workers[event["pid"]].dump = event.get("dump") or ""
        elif kind == "child_exit" and event["child"] in self._workers:
            self._workers[event["child"]].status = event["status"]
        elif kind == "signal_sent" and event["target"] in self._workers:
            worker = self._workers[event["target"]]
            worker.dismissed = event.get("pid") in (None, worker.owner)
        elif kind == "failed_sample":
            self._last_failure[event["pid"]] = event
        elif kind == "sample_skipped":
            self._note_skip(event)

    def refine(self, verdict: Verdict) -> Verdict:
        suspects = self._suspects(verdict)
        if verdict.cause in _LESS_SPECIFIC:
            found = [(rank, record) for process, rank in suspects if (record := self._fatal_sample(process, verdict))]
            if found:
                return blame_samples(verdict, found, self.job.settings.skip_bad_samples)
        for process, rank in suspects if verdict.cause in _MAY_BE_A_WORKER else ():
            if dead := self._dead_worker(process, verdict):
                return blame_worker(verdict, rank, *dead)
        return verdict

    def prepare(self, verdict: Verdict, plan: Plan) -> None:
        if verdict.cause != "dataloader_error":
            return
        ids, failed = verdict.details.get("sample_ids", []), self._memory["failed"]
        if verdict.details.get("over_skip_limit"):
            plan.stop(f"more samples are bad than --skip-bad-samples {self.job.settings.skip_bad_samples} allows")
        elif set(ids) & set(failed):  # however many checkpoints lie between: every epoch would end there
            plan.stop("the same sample failed again")
        failed[:] = list(dict.fromkeys([*failed, *ids]))[-_FAILURES_KEPT:]

    def _note_skip(self, event: Event) -> None:
        skipped, limit = self._memory["skipped"], self.job.settings.skip_bad_samples
        skipped.append(event["id"])
        if len(skipped) <= _SKIPS_SAID or len(skipped) == limit:
            more = "\nThe report lists any further ones." if len(skipped) == _SKIPS_SAID < limit else ""
            what = printable(f"{name_sample(event)}, {len(skipped)} of {limit}: {event['error']}")
            self.job.say(f"skipped {what}{more}")

    def _suspects(self, verdict: Verdict) -> list[tuple[Process, int | None]]:
        """Those that the verdict blames, earliest first. Before its first step a process may not be a rank yet."""
        attempt = self.job.attempt
        blamed: list[tuple[Process, int | None]] = [
            (attempt.ranks[rank], rank) for rank in verdict.ranks if rank in attempt.ranks
        ]
        blamed.sort(key=lambda suspect: (suspect[0].exception or {}).get("at", math.inf))
        early = [process for process in attempt.processes.values() if process.role == "other" and process.exception]
        return blamed or [(process, next(iter(verdict.ranks), None)) for process in early]

    def _fatal_sample(self, process: Process, verdict: Verdict) -> Json | None:
        if process.exception is not None:
            return process.exception.get("sample")
        # The script may have caught the error, printed it and exited. If it went on, the error was no failure.
        failure = self._last_failure.get(process.pid)
        if failure is None or process.pulse.get("progress", {}).get("batches") != failure["batches"]:
            return None
        record: Json = failure["sample"]
        message = record["error"].partition(": ")[2]
        printed = bool(message) and any(message[:80] in evidence.text for evidence in verdict.evidence)
        return record if printed or verdict.cause == "dataloader_error" else None

    def _dead_worker(self, process: Process, verdict: Verdict) -> tuple[Worker, int | None] | None:
        """The worker whose end the process failed of, and the signal that ended it."""
        named = _DEAD_WORKER.search(process.exception["text"] if process.exception else "")
        if named and int(named[1]) in self._workers:
            worker = self._workers[int(named[1])]
            return worker, fatal_signal(worker, named[2])
        if verdict.cause == "dataloader_worker_died":  # the rank noticed only a broken connection
            for worker in reversed(self._workers.values()):
                if worker.owner == process.pid and not worker.dismissed and (worker.status or worker.dump):
                    return worker, fatal_signal(worker, None)
        return None
