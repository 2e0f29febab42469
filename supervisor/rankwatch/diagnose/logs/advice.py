"""What to do about a verdict, in a line or two. `rankwatch explain` has the longer text."""

from __future__ import annotations

import math
import re
import signal

from rankwatch.diagnose.logs.catalog import BUILT_IN
from rankwatch.model import Verdict
from rankwatch.text import name_ranks

_BY_SIGNATURE = {(signature.cause, signature.name): signature.advice for signature in BUILT_IN}

_GENERAL = {
    "dataloader_worker_died": ["Run once with num_workers=0 and PYTHONFAULTHANDLER=1 to see the line that crashes."],
    "shm_exhausted": [
        "Enlarge /dev/shm (docker run --shm-size=16g; in Kubernetes an emptyDir with medium: Memory),"
        " or lower the DataLoader's num_workers or prefetch_factor."
    ],
    "host_oom": [
        "Ask for more memory (sbatch --mem, or the container's limit), or lower the DataLoader's num_workers.",
        "If it grew slowly, look for Python lists in the dataset and for losses kept without .item().",
    ],
    "killed": [
        "Look for the OOM killer first: `dmesg -T | grep -i oom` on that node, or `sacct -j JOB -o State,MaxRSS`.",
        "If it was memory, ask for more, lower num_workers, or load the model on one rank at a time.",
    ],
    "cuda_error": [
        "CUDA reports late, so the line shown may be innocent; run with CUDA_LAUNCH_BLOCKING=1 to get the true one.",
        "If it keeps to one GPU, look for an Xid in that node's `dmesg`.",
    ],
    "fd_exhausted": [
        'Put `ulimit -n 65536` in the job script, or call torch.multiprocessing.set_sharing_strategy("file_system").',
        "Clone the tensors that you keep from a batch: each holds a file open.",
    ],
    "environment_error": ["Correct the installation or the command on every node; a restart would fail the same way."],
    "ddp_misuse": ["Run with TORCH_DISTRIBUTED_DEBUG=DETAIL to see the parameters concerned."],
    "collective_mismatch": [
        "Look for a collective, or a tensor's size, that depends on the rank or its data: logging, early exits, eval.",
        "TORCH_DISTRIBUTED_DEBUG=DETAIL stops at the first collective that differs.",
    ],
    "hang": ["See where each rank stands with `py-spy dump --pid PID`; under rankwatch the stacks are in the report."],
    "rank_exited_early": [
        "Give every rank the same number of batches (drop_last=True, or DDP's join()), and decide on stopping together."
    ],
    "peer_lost": ["The first failure is on another node: pass every node's log to `rankwatch report` together."],
    "nccl_error": ["Run with NCCL_DEBUG=INFO: the first NCCL WARN line names the call that failed."],
    "gpu_misassigned": [
        "Start no more ranks a node than it has visible GPUs (--nproc-per-node, CUDA_VISIBLE_DEVICES, --gres).",
        "Call torch.cuda.set_device with LOCAL_RANK, not RANK, before the first collective.",
    ],
    "time_limit": [
        "Resume from the last checkpoint, with a longer --time or with `#SBATCH --requeue` under rankwatch."
    ],
    "preempted": ["Submit with `#SBATCH --requeue` and `--open-mode=append`, and resume from the last checkpoint."],
    "terminated": ["If nobody meant to stop it, see who did: `sacct -j JOB -o State%30` names the user who cancelled."],
    "resume_failed": ["Tell rankwatch how the script resumes, for example --resume-arg '--resume {path}'."],
    "unknown": [
        "The error itself is not here. Keep standard error of every rank and node (`2>&1`, torchrun --tee 3).",
        "Run under rankwatch, or with PYTHONFAULTHANDLER=1 and @record on main(), to get a traceback next time.",
    ],
}


def advise(verdict: Verdict) -> list[str]:
    specific = _BY_SIGNATURE.get((verdict.cause, verdict.details.get("signature", "")))
    if specific:
        return list(specific)
    if verdict.cause in _TAILORED:
        return _TAILORED[verdict.cause](verdict)
    return list(_GENERAL.get(verdict.cause, ()))


def _user_exception(verdict: Verdict) -> list[str]:
    place = f"at {verdict.frame.file}:{verdict.frame.line}" if verdict.frame else "in the traceback"
    return [f"Fix the {verdict.details.get('exception', 'error')} {place}."]


def _dataloader_error(verdict: Verdict) -> list[str]:
    sample = verdict.sample or {}
    culprit = sample.get("path") or sample.get("shard") or sample.get("key")
    if culprit or "index" in sample:
        return [f"Repair or remove {culprit or 'sample ' + str(sample['index'])}, or pass --skip-bad-samples 10."]
    return ["Run under rankwatch to learn which sample it is; --skip-bad-samples 10 records it and carries on."]


def _cuda_oom(verdict: Verdict) -> list[str]:
    details = verdict.details
    advice = ["Lower the batch size per GPU and accumulate gradients to match, or turn on activation checkpointing."]
    if _gibibytes(details.get("reserved_unused")) >= max(1, _gibibytes(details.get("requested"))):
        advice.insert(
            0,
            f"{details['reserved_unused']} was reserved but unused:"
            " set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True in the job's environment.",
        )
    if "other_process" in details:
        advice.append(f"Process {details['other_process']} also held memory on that GPU: see `nvidia-smi`.")
    return advice


def _gibibytes(amount: object) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) GiB", str(amount))
    return float(match[1]) if match else 0


def _native_crash(verdict: Verdict) -> list[str]:
    if verdict.details.get("signal") == signal.SIGBUS:
        return ["SIGBUS means that a mapped file went away or /dev/shm filled up: check `df /dev/shm` and the storage."]
    if verdict.details.get("signal") == signal.SIGILL:
        return ["A library uses instructions that this CPU lacks: install or build it on the node where it runs."]
    if verdict.frame:
        place = f"{verdict.frame.file}:{verdict.frame.line}"
        return [f"Check that the native library called at {place} was built for this torch and CUDA."]
    return ["Set PYTHONFAULTHANDLER=1, or run under rankwatch, to get the Python line that crashed."]


def _disk_full(verdict: Verdict) -> list[str]:
    place = verdict.details.get("path", "the output folder")
    return [f"Free space or quota for {place} (`df -h`, `quota -s`). A file written at that moment is incomplete."]


def _checkpoint_corrupt(verdict: Verdict) -> list[str]:
    return [
        f"Resume from the checkpoint before {verdict.details.get('checkpoint', 'this one')}.",
        "Save under a temporary name and rename when done, so that an interrupted save is never picked up.",
    ]


def _collective_timeout(verdict: Verdict) -> list[str]:
    timeout_s = verdict.details.get("timeout_s")
    longer = f"minutes={math.ceil(4 * timeout_s / 60)}" if timeout_s else "hours=2"
    raise_it = f"pass timeout=timedelta({longer}) to init_process_group and new_group."
    if verdict.ranks:
        return [
            f"If {name_ranks(verdict.ranks)} had honest work to do (evaluation, saving, preparing data), {raise_it}"
        ]
    return [
        "Run under rankwatch, or read every node's log together, to see which rank is late and where.",
        f"If a rank has long work of its own, {raise_it}",
    ]


def _rendezvous_failed(verdict: Verdict) -> list[str]:
    master = verdict.details.get("master", "the master")
    port = f"port {verdict.details['port']}" if "port" in verdict.details else "its port"
    return [f"Check that {master} started, that its name resolves on every node, and that {port} is open to them."]


def _port_in_use(verdict: Verdict) -> list[str]:
    port = verdict.details.get("port")
    holder = f"what holds port {port} (`ss -ltnp 'sport = :{port}'`)" if port else "the earlier job that holds the port"
    return [f"Pass another --master-port (--standalone picks a free one), or end {holder}."]


def _bad_node(verdict: Verdict) -> list[str]:
    nodes = verdict.details.get("node") or ",".join(host for host in verdict.hosts if host != "localhost") or "NODE"
    return [f"Resume on other nodes (sbatch --exclude={nodes}), and tell the cluster's administrators."]


_TAILORED = {
    "user_exception": _user_exception,
    "dataloader_error": _dataloader_error,
    "cuda_oom": _cuda_oom,
    "segfault": _native_crash,
    "aborted": _native_crash,
    "disk_full": _disk_full,
    "checkpoint_corrupt": _checkpoint_corrupt,
    "collective_timeout": _collective_timeout,
    "rendezvous_failed": _rendezvous_failed,
    "port_in_use": _port_in_use,
    "gpu_hardware": _bad_node,
    "node_failure": _bad_node,
}
