"""Verdicts on a sample that failed to load, and on a DataLoader worker that died."""

from __future__ import annotations

import linecache
import re
import signal
from dataclasses import dataclass, replace

from rankwatch.model import Evidence, Frame, Json, StackGroup, Verdict, frames_from_rows
from rankwatch.text import shorten, signal_name

_PUBLIC_FIELDS = ("index", "loader_index", "path", "shard", "key", "batch", "dataset", "worker")
_MOST_OTHERS_NAMED = 3
_DUMP_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


@dataclass
class Worker:
    pid: int
    number: int | None
    owner: int  # the pid of the process whose loader started it
    status: int | None = None
    dump: str = ""
    dismissed: bool = False  # its owner or the supervisor signalled it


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


def fatal_signal(worker: Worker, description: str | None) -> int | None:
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
