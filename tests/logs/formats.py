"""Writes logs in the formats of torch, its launchers and SLURM."""

# ruff: noqa: E501 - log lines are easier to compare with the real ones when they are whole

import signal

LIB = "/opt/env/lib/python3.10/site-packages"
SCRIPT = [("/srv/job/train.py", 90, "<module>", "main()"), ("/srv/job/train.py", 61, "main", "loss = step(batch)")]
CAUGHT = [("/srv/job/train.py", 61, "main", "loss = step(batch)")]
INIT = [*SCRIPT, (f"{LIB}/torch/distributed/distributed_c10d.py", 1305, "init_process_group", "store = next(it)")]
LOAD = [*SCRIPT, (f"{LIB}/torch/serialization.py", 1040, "load", "return _legacy_load(opened_file)")]
TORCHRUN = [
    ("/opt/env/bin/torchrun", 8, "<module>", "sys.exit(main())"),
    (f"{LIB}/torch/distributed/run.py", 892, "run", "elastic_launch("),
    (f"{LIB}/torch/distributed/launcher/api.py", 264, "launch_agent", "raise ChildFailedError("),
]
WORKER = [
    (f"{LIB}/torch/utils/data/_utils/worker.py", 308, "_worker_loop", "data = fetcher.fetch(index)"),
    ("/srv/job/data.py", 33, "__getitem__", "image = read(self.paths[index])"),
]
BANNER = "W0102 03:04:05.678000 77 torch/distributed/run.py:793] Setting OMP_NUM_THREADS environment variable to be 1\n"
RESET = "RuntimeError: [../third_party/gloo/gloo/transport/tcp/pair.cc:534] Connection closed by peer [192.0.2.7]:4711"
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 39.39 GiB"


def steps(count=6, first=0):
    return "".join(f"step {step} loss {2 / (step + 1):.4f}\n" for step in range(first, first + count))


def prefixed(prefix, text):
    return "".join(f"{prefix}{line}\n" for line in text.splitlines())


def traceback(error, rank=None, frames=SCRIPT):
    stack = "".join(f'  File "{file}", line {line}, in {name}\n    {code}\n' for file, line, name, code in frames)
    text = f"Traceback (most recent call last):\n{stack}{error}\n"
    return text if rank is None else prefixed(f"[rank{rank}]: ", text)


def chained(first, second, rank=None):
    link = "\nDuring handling of the above exception, another exception occurred:\n\n"
    text = traceback(first, frames=CAUGHT) + link + traceback(second)
    return text if rank is None else prefixed(f"[rank{rank}]: ", text)


def in_worker(error, rank=None):
    name = error.partition(":")[0]
    original = "Original " + traceback(error, frames=WORKER)
    return traceback(f"{name}: Caught {name} in DataLoader worker process 3.\n{original}", rank)


def abort(message):
    return f"terminate called after throwing an instance of 'c10::Error'\n  what():  {message}\n"


def first_failure(codes, stopped=(), first_rank=0):
    """What torchrun prints when it notices a failure. `codes` maps local ranks to statuses, its root cause first."""
    head = "0102 03:14:05.678000 77 torch/distributed/elastic/multiprocessing/api.py:897]"
    pid = 500 + first_rank
    text = "".join(f"W{head} Sending process {pid + local} closing signal SIGTERM\n" for local in stopped)
    local, code = next(iter(codes.items()))
    return text + f"E{head} failed (exitcode: {code}) local_rank: {local} (pid: {pid + local}) of binary: python\n"


def gives_up(codes, stopped=(), first_rank=0, host="n1", time="03:14:05"):
    entries = []
    for index, (local, code) in enumerate(codes.items()):
        pid = 500 + first_rank + local
        why = f"Signal {-code} ({signal.Signals(-code).name}) received by PID {pid}" if code < 0 else "To enable it see"
        entries.append(
            f"[{index}]:\n  time      : 2025-01-02_{time}\n  host      : {host}\n"
            f"  rank      : {first_rank + local} (local_rank: {local})\n  exitcode  : {code} (pid: {pid})\n"
            f"  error_file: <N/A>\n  traceback : {why}\n"
        )
    others = "".join(entries[1:]) or "  <NO_OTHER_FAILURES>\n"
    table = (
        f"{'=' * 40}\ntrain.py FAILED\nFailures:\n{others}Root Cause (first observed failure):\n{entries[0]}{'=' * 40}"
    )
    error = f"torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n{table}"
    return first_failure(codes, stopped, first_rank) + traceback(error, frames=TORCHRUN)


def spawned(index, inner):
    error = f"torch.multiprocessing.spawn.ProcessRaisedException: \n\n-- Process {index} terminated with the following error:"
    return traceback(error) + inner


def watchdog(rank, number=9, operation="ALLREDUCE", size=1024, in_group=None, prefix=True):
    return (
        f"{f'[rank{rank}]:' if prefix else ''}[E ProcessGroupNCCL.cpp:616] [Rank {rank if in_group is None else in_group}]"
        f" Watchdog caught collective operation timeout: WorkNCCL(SeqNum={number}, OpType={operation}, NumelIn={size},"
        f" NumelOut={size}, Timeout(ms)=600000) ran for 600012 milliseconds before timing out.\n"
    )


def watchdogs(*ranks, **options):
    return "".join(watchdog(rank, **options) for rank in ranks)


def dump_signal(rank, enqueued, completed, sender="rank 0"):
    return (
        f"[rank{rank}]:[E102 03:14:05.123456789 ProcessGroupNCCL.cpp:1746] [PG ID 0 PG GUID 0(default_pg) Rank {rank}]"
        f" Received a dump signal due to a collective timeout from {sender} and we will try our best to dump the debug"
        f" info. Last enqueued NCCL work: {enqueued}, last completed NCCL work: {completed}.\n"
    )


def cancelled(reason="", what="JOB 81"):
    return f"slurmstepd: error: *** {what} ON n1 CANCELLED AT 2025-01-02T03:14:05{reason and ' DUE TO '}{reason} ***\n"


def death_signal(number=15):
    error = f"torch.distributed.elastic.multiprocessing.api.SignalException: Process 77 got signal: {number}"
    return (
        f"W0102 03:14:05.678000 77 torch/distributed/elastic/agent/server/api.py:704] Received {number} death signal\n"
        + traceback(error, frames=TORCHRUN)
    )
