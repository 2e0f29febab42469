"""Schedulers and people ending a job."""

from rankwatch.diagnose.logs.signature import Depth, Signature

SCHEDULER = (
    Signature(
        "slurm_time_limit",
        "time_limit",
        ("due to time limit",),
        "The job reached SLURM's time limit.",
        "slurmstepd: error: *** JOB 81 ON n1 CANCELLED AT 2025-01-02T03:04:05 DUE TO TIME LIMIT ***",
        fatal=True,
    ),
    Signature(
        "submitit_time_limit",
        "time_limit",
        ("this job is timed-out", "job not requeued because: timed-out", "job has timed out"),
        "The job reached its time limit, says submitit.",
        "submitit WARNING (2025-01-02 03:04:05,678) - Caught signal SIGUSR2 on n1: this job is timed-out.",
        fatal=True,
    ),
    Signature(
        "other_time_limit",
        "time_limit",
        (
            "job killed: walltime",
            "term_runlimit",
            "deadlineexceeded",
            "job was active longer than",
            "maxruntimeexceeded",
        ),
        "The job reached the scheduler's time limit.",
        "=>> PBS: job killed: walltime 86432 exceeded limit 86400",
        pattern=r"walltime|TERM_RUNLIMIT|reason\W{1,12}DeadlineExceeded|active longer|MaxRuntime",
        fatal=True,
    ),
    Signature(
        "preemption",
        "preempted",
        ("due to preemption", "this job is preempted", "term_preempt", "preempted by", "preemptionbyscheduler"),
        "The scheduler gave the job's nodes to another job.",
        "slurmstepd: error: *** JOB 81 ON n1 CANCELLED AT 2025-01-02T03:04:05 DUE TO PREEMPTION ***",
        pattern=r"due to preemption|job is preempted|TERM_PREEMPT"
        r"|Preempted by (?:a )?(?:pod|\S{1,200} on node)|ByScheduler",
        fatal=True,
    ),
    Signature(
        "node_lost",
        "node_failure",
        ("due to node failure", "node failure on", "terminated in response to imminent node shutdown"),
        "The scheduler lost one of the job's nodes.",
        "srun: error: Node failure on n7",
        fatal=True,
    ),
    Signature(
        "mpi_daemon_lost",
        "node_failure",
        ("has lost communication with a remote daemon", "daemon has unexpectedly failed after launch"),
        "mpirun lost one of the job's nodes.",
        "ORTE has lost communication with a remote daemon.",
        fatal=True,
    ),
    Signature(
        "accounted_time_limit",
        "time_limit",
        ("state: timeout", "state=timeout"),
        "The job reached SLURM's time limit.",
        "State: TIMEOUT (exit code 0)",
        pattern=r"State[:= ]{1,2}(?-i:TIMEOUT)\b",
        fatal=True,
    ),
    Signature(
        "accounted_node_failure",
        "node_failure",
        ("node_fail", "nodelost"),
        "The scheduler lost one of the job's nodes.",
        "State: NODE_FAIL (exit code 0)",
        pattern=r"(?-i:\bNODE_FAIL\b(?!,)|Reason: {1,12}NodeLost)",
        fatal=True,
    ),
    Signature(
        "requeued",
        "preempted",
        ("due to job requeue",),
        "The job was stopped and put back in the queue; the log does not say by whom.",
        "slurmstepd: error: *** JOB 81 ON n1 CANCELLED AT 2025-01-02T03:04:05 DUE TO JOB REQUEUE ***",
        fatal=True,
        depth=Depth.CONSEQUENCE,
    ),
    Signature(
        "lightning_requeue",
        "time_limit",
        ("handling auto-requeue signal", "handling sigusr1"),
        "Lightning got SLURM's warning of the time limit and requeued the job.",
        "[rank: 0] Handling auto-requeue signal: 10",
        fatal=True,
        depth=Depth.CONSEQUENCE,
    ),
)

STOPS = (
    Signature(
        "scancel",
        "terminated",
        (" cancelled at ",),
        "The job was cancelled: SLURM gives no reason, which is how scancel looks.",
        "slurmstepd: error: *** JOB 81 ON n1 CANCELLED AT 2025-01-02T03:04:05 ***",
        pattern=r"(?:JOB|STEP) \S{1,40} (?:ON \S{1,253} )?CANCELLED AT (?!.*TASK FAILURE)",
        fatal=True,
    ),
    Signature(
        "hangup",
        "terminated",
        ("death signal", "got signal: "),
        "The launcher got SIGHUP, as when its terminal closes.",
        "Received Signals.SIGHUP death signal, shutting down workers",
        pattern=r"(?:SIGHUP|Received 1) death|got signal: 1\b",
        fatal=True,
        advice=(
            "Start the job in tmux, or with setsid: nohup does not protect torchrun, which handles SIGHUP itself.",
        ),
    ),
    Signature(
        "interrupt",
        "terminated",
        ("keyboardinterrupt", "death signal", "got signal: ", "srun: forcing job termination", "sending ctrl-c to"),
        "The job was interrupted, as by Ctrl-C.",
        "KeyboardInterrupt",
        pattern=r"^\s*KeyboardInterrupt|KeyboardInterrupt:?$|Detected KeyboardInterrupt"
        r"|(?:SIGINT|Received 2) death|got signal: 2\b|srun: ",
        fatal=True,
    ),
    Signature(
        "launcher_signalled",
        "terminated",
        ("death signal", "got signal: ", "received sigterm", "sigtermexception", "term_owner"),
        "The job was told to stop by a signal; the log does not say who sent it.",
        "Received 15 death signal, shutting down workers",
        pattern=r"Received \S{1,20} death|Process \d{1,9} got signal|\] Received SIGTERM: 15"
        r"|SIGTERMException|TERM_OWNER",
        fatal=True,
    ),
)
