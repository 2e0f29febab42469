"""How a capability, such as watching GPUs or choosing a checkpoint, plugs into the attempt loop."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from rankwatch.launch.command import Command
    from rankwatch.model import Finding, Frame, Json, Report, Verdict
    from rankwatch.recover.plan import Plan
    from rankwatch.settings import Settings
    from rankwatch.watch.state import AttemptState, Event


class Job(Protocol):
    """What a feature sees of the supervised command. Only `emit` and `say` may be called from other threads."""

    settings: Settings
    command: Command  # as the user gave it, with its environment and working folder
    attempt: AttemptState
    host: str
    run_dir: Path
    memory: Json  # kept across attempts and requeues: JSON only, under a key of the feature's own

    @property
    def output_blocked(self) -> bool:
        """Whether the job may be waiting for whoever reads its output."""

    def emit(self, kind: str, **fields: Any) -> None:
        """Add an event. Pulses and kinds that end in `_sample` are not written to the journal."""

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

    def report(self) -> Report:
        """The run so far."""

    def write_file(self, name: str, content: Json) -> None:
        """Replace a JSON file in the run folder: atomically, in the background, without secrets."""


class Feature:
    """Each hook runs on the attempt loop's thread and must not block. One that raises turns its feature off."""

    def __init__(self, job: Job) -> None:
        self.job = job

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

    def prepare(self, verdict: Verdict, plan: Plan) -> None:
        """Fill in the plan for a next attempt, or stop it. Change nothing on disk: it may not be carried out."""

    def carry_out(self, plan: Plan) -> None:
        """The plan is a restart or a requeue: do what it needs, which may take time. It can still be stopped."""

    def attempt_recorded(self) -> None:
        """The attempt and what follows it are in `job.report()`."""

    def close(self) -> None:
        """The command will not run again. `job.report()` has the outcome."""
