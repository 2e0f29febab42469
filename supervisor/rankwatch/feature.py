"""How a capability, such as watching GPUs or choosing a checkpoint, plugs into the attempt loop."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Protocol, TypeVar

if TYPE_CHECKING:
    from rankwatch.launch.command import Command
    from rankwatch.model import Finding, Frame, Json, Report, Verdict
    from rankwatch.recover.plan import Plan
    from rankwatch.redaction import Redactor
    from rankwatch.settings import Settings
    from rankwatch.watch.state import AttemptState, Event

F = TypeVar("F", bound="Feature")


class Job(Protocol):
    """What a feature sees of the supervised command. Only `emit` and `say` may be called from other threads."""

    settings: Settings
    command: Command  # as the user gave it, with its environment and working folder
    attempt: AttemptState
    host: str
    redactor: Redactor  # for whatever leaves this supervisor by another way than the run folder
    run_dir: Path
    probe_dir: Path  # private, on this node, and gone with the supervisor: `probe.state.directory`
    stop_signal: int | None  # once someone has asked the job to stop
    end_by: float  # on the monotonic clock: when no more time can be left for the ranks' clean-up
    memory: Json  # kept across attempts and requeues: JSON only, under a key of the feature's own

    @property
    def output_blocked(self) -> bool:
        """Whether the job may be waiting for whoever reads its output."""

    @property
    def stdin(self) -> str:
        """A path that leads to the command's standard input."""

    def emit(self, kind: str, **fields: Any) -> None:
        """Add an event. Pulses and kinds that end in `_sample` are not written to the journal."""

    def record(self, kind: str, **fields: Any) -> None:
        """Write an event to the journal only."""

    def say(self, text: str) -> None:
        """Print a line, and any further ones indented, on standard error."""

    def warn(self, finding: Finding, key: str = "") -> None:
        """Print and record a finding. One with the same kind and key only updates the record."""

    def end_attempt(self, verdict: Verdict, began_at: float | None = None) -> None:
        """End the attempt for this reason, whose first sign was at `began_at`. Saves in progress may finish."""

    def ask(self, pid: int, kind: str, **fields: Any) -> None:
        """Send a request to a rank's probe (see `probe.state.requests`). The answer comes as an event."""

    def stack_of(self, pid: int) -> list[Frame]:
        """The main thread's stack, even while the GIL is held; empty if none comes within a moment."""

    def wait_for(self, condition: Callable[[], object], timeout: float) -> bool:
        """Between attempts: handle events until `condition` holds, time is up, or someone stops the job."""

    def feature(self, kind: type[F]) -> F | None:
        """Another feature, unless it is off."""

    def report(self) -> Report:
        """The run so far."""

    def write_file(self, name: str, content: Json) -> None:
        """Replace a JSON file in the run folder: atomically, in the background, without secrets."""

    def flush(self, timeout: float) -> None:
        """Wait until what has been recorded and said is written."""


class Feature:
    """Each hook runs on the attempt loop's thread and must not block.

    One that raises turns its feature off, which then gets only `finished` and `close`.
    """

    def __init__(self, job: Job) -> None:
        self.job = job

    def before_first_start(self, plan: Plan) -> None:
        """Only for the features of a cluster, which load this early: complete the first attempt's plan."""

    def takes_signal(self, signal: int) -> bool:
        """Whether this feature deals with a "signal" event (SIGUSR1, SIGUSR2, SIGTERM), so it is not passed on."""
        return False

    def start_attempt(self, plan: Plan) -> str | None:
        """Start the attempt from waiting processes and return their launch's name; or None for a cold start."""
        return None

    def on_other_launch(self, event: Event) -> None:
        """An event from a process that is not the current attempt's."""

    def attempt_started(self) -> None:
        """`job.attempt` is a new one."""

    def on_event(self, event: Event) -> None:
        """An event, already applied to `job.attempt`."""

    def tick(self, now: float) -> None:
        """About once a second, just after the ranks' pulses, while the attempt is running."""

    def saving(self, now: float) -> bool:
        """Whether a save that can still finish is in progress, so that no rank may be signalled yet."""
        return False

    def refine(self, verdict: Verdict) -> Verdict:
        """The attempt's ranks are gone: correct the verdict, or add to it."""
        return verdict

    def agree_on_verdict(self, verdict: Verdict) -> Verdict:
        """Exchange this node's verdict, `none` included, for the whole job's. May wait, with `job.wait_for`."""
        return verdict

    def prepare(self, verdict: Verdict, plan: Plan) -> None:
        """Fill in the plan for a next attempt, or stop it. Change nothing on disk: it may not be carried out."""

    def agree_on_plan(self, verdict: Verdict, plan: Plan) -> None:
        """The policy has had its say: make the plan the whole job's, or make it a requeue. May wait."""

    def carry_out(self, plan: Plan) -> None:
        """The plan is a restart or a requeue: do what it needs, which may take time. It can still be stopped."""

    def attempt_recorded(self) -> None:
        """The attempt and what follows it are in `job.report()`."""

    def finished(self) -> None:
        """The last attempt is over: end any process of your own that serves the attempts."""

    def close(self) -> None:
        """The command will not run again. `job.report()` has the outcome, or "running" if a script goes on."""
