"""Name the sample that failed to load or the DataLoader worker that died, and stop when a restart cannot help."""

from __future__ import annotations

import contextlib
import linecache
import math
import re
import signal
from dataclasses import dataclass, replace

from rankwatch.feature import Feature, Job
from rankwatch.model import Evidence, Frame, Json, StackGroup, Verdict, frames_from_rows
from rankwatch.probe import data_ledger
from rankwatch.recover.plan import Plan
from rankwatch.text import printable, shorten, signal_name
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
_PUBLIC_FIELDS = ("index", "loader_index", "path", "shard", "key", "batch", "dataset", "worker")
_WORKERS_KEPT = 1024
_FAILURES_KEPT = 100
_SKIPS_SAID = 10
_MOST_OTHERS_NAMED = 3

_DEAD_WORKER = re.compile(r"DataLoader worker \(pid(?:\(s\))? (\d+)[\d, ]*\)(?: is killed by signal: ([\w /-]+))?")
_DUMP_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


@dataclass
class Worker:
    pid: int
    number: int | None
    owner: int  # the pid of the process whose loader started it
    status: int | None = None
    dump: str = ""
    dismissed: bool = False  # its owner or the supervisor signalled it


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
            return worker, _signal_of(worker, named[2])
        if verdict.cause == "dataloader_worker_died":  # the rank noticed only a broken connection
            for worker in reversed(self._workers.values()):
                if worker.owner == process.pid and not worker.dismissed and (worker.status or worker.dump):
                    return worker, _signal_of(worker, None)
        return None


def name_sample(record: Json) -> str:
    """`sample 4711 (images/4711.webp)`, `sample 'a7' in shard 003.tar`, or as much of that as is known."""
    path, shard = record.get("path"), record.get("shard")
    if record.get("key") is not None:
        return f"sample '{record['key']}'" + (f" in shard {shard}" if shard else f" in {path}" if path else "")
    if shard:
        return f"shard {shard}"
    if record.get("index") is not None:
        return f"sample {shorten(str(record['index']), 60)} " + (f"({path})" if path else f"of {record['dataset']}")
    if path:
        return f"a sample from {path}"
    return f"a {'batch' if 'collating' in record else 'sample'} of {record['dataset']}"


def blame_samples(verdict: Verdict, found: list[tuple[int | None, Json]], skip_limit: int) -> Verdict:
    """`found` has each rank at fault with the probe's account of its sample; the first failed first."""
    rank, record = found[0]
    others = [
        f"{_who(other_rank).capitalize()} failed on {name_sample(other)}."
        for other_rank, other in found[1:]
        if name_sample(other) != name_sample(record)
    ]
    frames, ranks = frames_from_rows(record["frames"]), [] if rank is None else [rank]
    evidence = verdict.evidence
    message = record["error"].rpartition(": ")[2][:80]
    if not any(message in entry.text for entry in evidence):
        evidence = [Evidence(record["error"], "probe"), *evidence]
    details = {
        "sample_ids": sorted({each["id"] for _, each in found if "id" in each}),
        "over_skip_limit": any(each.get("over_limit") for _, each in found),
    }
    action = "collate" if record.get("collating") else "load"
    return replace(
        verdict,
        cause="dataloader_error",
        ranks=verdict.ranks or ranks,
        summary=f"{_who(rank).capitalize()} could not {action} {name_sample(record)}.",
        confidence="high",
        evidence=evidence,
        advice=_advice(record, skip_limit),
        frame=_user_frame(frames) or verdict.frame,
        sample={name: record[name] for name in _PUBLIC_FIELDS if record.get(name) is not None},
        notes=[*_notes(record), *others[:_MOST_OTHERS_NAMED], *verdict.notes],
        details={**verdict.details, **{name: value for name, value in details.items() if value}},
    )


def _who(rank: int | None) -> str:
    return "the script" if rank is None else f"rank {rank}"


def _notes(record: Json) -> list[str]:
    notes = []
    if record["worker"] is not None:
        notes.append(f"It failed in DataLoader worker {record['worker']}.")
    if "loader_index" in record:
        own = f"The index is {record['dataset']}'s own"
        notes.append(f"{own}; the loader's dataset has it at {record['loader_index']}.")
    if "other_paths" in record:
        notes.append(f"The sample also uses {', '.join(record['other_paths'])}.")
    if "batch" in record:
        notes.append(f"The batch's indices: {shorten(', '.join(map(str, record['batch'])), 100)}.")
    return notes


def _advice(record: Json, skip_limit: int) -> list[str]:
    if record.get("collating"):
        return ["Each sample loaded, but they do not fit together: compare their shapes, types and keys."]
    if record.get("shard"):
        skip = "pass handler=webdataset.warn_and_continue to the stage that failed"
        return [f"Repair {record['shard']} or leave it out, or {skip}."]
    if "index" not in record:
        return [f"Repair or remove {record['path']}." if "path" in record else "Catch the error in the dataset."]
    repair = f"Repair or remove {record.get('path') or name_sample(record)}"
    if record.get("over_limit"):
        return [f"{repair} and the samples skipped before it, or raise --skip-bad-samples above {skip_limit}."]
    return [f"{repair}." if skip_limit else f"{repair}, or pass --skip-bad-samples 10."]


def blame_worker(verdict: Verdict, rank: int | None, worker: Worker, number: int | None) -> Verdict:
    ranks = [] if rank is None else [rank]
    name = signal_name(number) if number else None
    how = f"died of {name}" if name else f"exited with status {worker.status}" if worker.status else "died"
    stack = _crashed_stack(worker.dump)
    advice, stacks = verdict.advice, verdict.stacks
    if stack:
        stacks = [*stacks, StackGroup(ranks, f"DataLoader worker {worker.number}", stack)]
        advice = ["Native code crashed under that line: check the file that it read and the library's version."]
    return replace(
        verdict,
        cause="dataloader_worker_died",
        ranks=verdict.ranks or ranks,
        summary=f"DataLoader worker {worker.number} of {_who(rank)} {how}.",
        advice=advice,
        frame=_user_frame(stack),  # where the rank was when it noticed is chance
        sample={"worker": worker.number},
        stacks=stacks,
        details={**verdict.details, "worker": worker.number, "worker_pid": worker.pid, "signal": name},
    )


def _signal_of(worker: Worker, description: str | None) -> int | None:
    if worker.status is not None and worker.status < 0:
        return -worker.status
    fatal = re.search(r"Fatal Python error: (.*)", worker.dump)
    wanted = (description or (fatal[1] if fatal else "")).replace("-", " ").lower()
    return next((number for number in range(1, 32) if (signal.strsignal(number) or "").lower() == wanted), None)


def _user_frame(frames: list[Frame]) -> Frame | None:
    from rankwatch.diagnose.logs import user_frame  # large, and a healthy run never needs it

    return user_frame(frames)


def _crashed_stack(dump: str) -> list[Frame]:
    crashed = dump.rpartition("Fatal Python error")[2].partition("Current thread")[2].partition("\n\n")[0]
    rows = reversed(_DUMP_FRAME.findall(crashed))
    frames = [
        Frame(file, int(line), function, linecache.getline(file, int(line)).strip()) for file, line, function in rows
    ]
    # A forked worker still has its rank's frames beneath its own.
    start = max((at for at, frame in enumerate(frames) if frame.function == "_worker_loop"), default=0)
    return [frame for frame in frames[start:] if "/rankwatch/probe/" not in frame.file]
