"""Tell a GPU's hardware faults from the program's own, and put either behind the verdict that it explains."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rankwatch.diagnose.gpu_devices import Gpu
from rankwatch.diagnose.gpu_placement import Placement
from rankwatch.model import Evidence, Finding, Verdict
from rankwatch.text import name_ranks, plural, size

_PROGRAM_XIDS = {
    13: "an illegal instruction or address in a kernel",
    31: "an access to an unmapped address",
    43: "the GPU stopped a faulty program",
}
_FATAL_XIDS = {
    48: "a double-bit ECC error",
    62: "its micro-controller halted",
    64: "a bad memory row could not be replaced",
    74: "an NVLink error",
    79: "it has fallen off the bus",
    94: "a contained ECC error",
    95: "an uncontained ECC error",
    119: "its firmware did not answer",
    120: "a firmware error",
    140: "an unrecovered ECC error",
    143: "it could not be initialised",
    149: "an NVLink error",
}
_WARNING_XIDS = {63: "a bad memory row is to be replaced", 92: "many corrected ECC errors"}
_CLEAN_UP_XID = 45  # follows any kill of a process that was using the GPU
# What a broken GPU looks like from inside a job.
SYMPTOMS = ("cuda_error", "nccl_error", "hang", "collective_timeout", "aborted", "segfault", "peer_lost", "unknown")
_HARDWARE_ADVICE = "Run elsewhere, and have the GPU reset or replaced; nvidia-bug-report.sh collects the details."


@dataclass(frozen=True)
class GpuFault:
    index: int
    text: str
    blame: str  # "hardware", "wear" (the hardware's, but survivable), "program" or "unknown"
    at: float


def xid_fault(index: int, xid: int, at: float) -> GpuFault | None:
    if xid == _CLEAN_UP_XID:
        return None
    for blame, meanings in (("hardware", _FATAL_XIDS), ("wear", _WARNING_XIDS), ("program", _PROGRAM_XIDS)):
        if xid in meanings:
            return GpuFault(index, f"GPU {index} reported Xid {xid}: {meanings[xid]}", blame, at)
    return GpuFault(index, f"GPU {index} reported Xid {xid}", "unknown", at)


def faults_between(before: Sequence[Gpu], after: Sequence[Gpu], at: float) -> list[GpuFault]:
    """Errors that were counted before the job began are not the job's."""
    faults = []
    for old, new in zip(before, after):
        if new.lost and not old.lost:
            faults.append(GpuFault(new.index, f"GPU {new.index} is lost: the driver cannot reach it", "hardware", at))
        elif old.ecc_errors is not None and (count := (new.ecc_errors or 0) - old.ecc_errors) > 0:
            text = f"GPU {new.index} had {plural(count, 'uncorrectable ECC error')}"
            faults.append(GpuFault(new.index, text, "hardware", at))
    return list(dict.fromkeys(faults))  # MIG instances share their GPU's counters


def concerns_job(fault: GpuFault, placement: Placement) -> bool:
    return any(gpu.index == fault.index for gpu in placement.in_use or placement.given)


def _ranks_on(index: int, placement: Placement) -> list[int]:
    return sorted({rank for gpu in placement.in_use if gpu.index == index for rank in placement.ranks[gpu.uuid]})


def hardware_finding(fault: GpuFault, placement: Placement) -> Finding:
    ranks = _ranks_on(fault.index, placement)
    users = f" It is used by {name_ranks(ranks)}." if ranks else ""
    advice = _HARDWARE_ADVICE if fault.blame == "hardware" else "Have the GPU checked before it fails."
    return Finding("gpu_hardware", ranks, f"{fault.text}.{users}", [advice])


def refine_with_faults(verdict: Verdict, faults: Sequence[GpuFault], placement: Placement) -> Verdict:
    """`faults` are those of the job's GPUs from shortly before the attempt failed."""
    if not faults or verdict.cause not in (*SYMPTOMS, "gpu_hardware"):
        return verdict
    fatal = [fault for fault in faults if fault.blame == "hardware"]
    evidence = [Evidence(text, "nvml") for text in dict.fromkeys(fault.text for fault in fatal or faults)][:4]
    if not fatal:
        own = verdict.cause != "gpu_hardware" and all(fault.blame == "program" for fault in faults)
        notes = ["That Xid is caused by the program, not by the hardware."] if own else []
        return replace(verdict, evidence=[*verdict.evidence, *evidence], notes=[*verdict.notes, *notes])
    ranks = _ranks_on(fatal[0].index, placement)
    return Verdict(
        "gpu_hardware",
        ranks or (verdict.ranks if verdict.cause in ("cuda_error", "gpu_hardware") else []),
        f"{fatal[0].text}." + (f" It was used by {name_ranks(ranks)}." if ranks else ""),
        evidence=[*evidence, *verdict.evidence],
        advice=[_HARDWARE_ADVICE],
        hosts=verdict.hosts if ranks == verdict.ranks else [],
        notes=[] if verdict.cause == "gpu_hardware" else [f"The job saw this as {verdict.cause}."],
        stacks=verdict.stacks,
    )


def explain_cuda_oom(verdict: Verdict, placement: Placement) -> Verdict:
    """Say who else held the memory, which torch's own message does not."""
    gpus = [gpu for gpu in placement.in_use if set(verdict.ranks) & set(placement.ranks[gpu.uuid])]
    evidence, advice = [], []
    for gpu in gpus[:2]:
        if gpu.memory_used is None or not gpu.memory_total:
            continue
        text = f"Last measured: {gpu.label} had {size(gpu.memory_used)} of {size(gpu.memory_total)} in use"
        ranks, strays = placement.ranks[gpu.uuid], placement.strays.get(gpu.uuid, {})
        if len(ranks) > 1:
            text += f", shared by {name_ranks(ranks)}"
            advice.append("Give each rank a GPU of its own.")
        if strays:
            text += f"; stray contexts of {name_ranks(strays)} held {size(sum(filter(None, strays.values())))}"
        others = [used or 0 for pid, used in (gpu.processes or {}).items() if pid not in placement.pids]
        if placement.pids_are_ours and sum(others) > gpu.memory_total / 50:
            text += f"; processes other than the ranks held {size(sum(others))}"
            advice.append(f"See with nvidia-smi what else runs on {gpu.label}.")
        evidence.append(Evidence(text, "nvml"))
    return replace(verdict, evidence=[*verdict.evidence, *evidence], advice=[*dict.fromkeys(advice), *verdict.advice])
