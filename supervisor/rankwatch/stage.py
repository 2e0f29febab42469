"""One supervised command: its events, its processes, and the view of it that features get."""

from __future__ import annotations

import contextlib
import math
import queue
import signal
import time
from collections import deque
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable

from rankwatch import features
from rankwatch.cluster import placement
from rankwatch.feature import F
from rankwatch.launch import signals
from rankwatch.launch.background import has_torch
from rankwatch.launch.command import Command
from rankwatch.launch.environment import command_for_attempt
from rankwatch.model import Finding, Frame, Json, Report, Verdict
from rankwatch.probe import leftovers, state, tree
from rankwatch.recover.plan import Plan
from rankwatch.report.terminal import render_finding
from rankwatch.watch import dumps
from rankwatch.watch.hub import Connection
from rankwatch.watch.output_log import OutputLog
from rankwatch.watch.state import AttemptState, Event, wall_time

if TYPE_CHECKING:
    from rankwatch.run import Run

_TICK_OFFSET = 0.05  # after the whole second, on which the ranks pulse
_MOST_REPLAYED = 1000
_MOST_QUEUED = 50_000
_REWIND_WAIT = 10.0


class Abandoned(BaseException):
    """Ends a stage's thread once the command has been left to itself. No feature's hook is to catch it."""


class Stage:
    """A shell script has one of these for itself and one for each launcher or Python command inside it."""

    def __init__(self, run: Run, name: str, command: Command, holder: Connection) -> None:
        self.run, self.name, self.command, self.holder = run, name, command, holder
        self.settings = run.settings
        self.host = run.host
        self.redactor = run.recorder.redactor
        self.run_dir: Path = run.recorder.folder
        self.probe_dir = Path(run.private_folder)
        self.memory: Json = run.memories.recall(command)
        self.continues = bool(self.memory.get("unfinished"))  # from where an earlier allocation stopped
        self.features = features.Features(self)
        self.attempt: AttemptState = AttemptState(0, Plan(), time.monotonic())
        self.output_log = OutputLog(self.settings, self.say)
        self.watched = False  # whether its attempts are on record, and the features are at work
        self.saw_ranks = False
        self.launch = ""
        self.spared: set[int] = set()  # trees below the holder that are not the attempt's
        self.left_alone: set[int] = set()  # and the helpers that earlier attempts have left
        self.signalled: dict[int, float] = {}  # when each process was first told to end, by anyone
        self.cleaning_up: set[int] = set()  # those of them that a stop request has to wait for
        self.end_by = math.inf
        self.turns = 0  # of the event loop: the sign of life that the watchdog goes by
        self.ordered_end: tuple[Verdict, float] | None = None
        self.stop_signal: int | None = None
        self.stop_at = 0.0
        self.stop_now = False  # a second Ctrl-C
        self.ended_by_script = False
        self.shares_output = False  # with another command that trains at the same time
        self.holder_gone = False
        self.holds_launcher = False  # from signalling its ranks, as a save also does
        self._launches = 0
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._before_watching: deque[Event] = deque(maxlen=_MOST_REPLAYED)
        self._awaiting_leave: dict[int, Event] = {}  # by the launcher's pid
        self._unpassed: list[tuple[int, bool]] = []  # signals that came before the command had started
        self._started_late = self._rewinds_input = False
        self._probe_errors: set[str] = set()
        self._next_tick = 0.0

    # The `Job` that features see.

    @property
    def output_blocked(self) -> bool:
        return self.run.output.blocked

    @property
    def stdin(self) -> str:
        return f"/proc/{self.holder.pid}/fd/0"

    @property
    def grace(self) -> float:
        """How long a process has to end once it is told to: ours, or what the launcher would have given it."""
        command = self.command
        launchers = command.option("shutdown-timeout") or command.env.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "")
        return max(self.settings.stop_grace, int(launchers) if launchers.isdecimal() else 0)

    def emit(self, kind: str, **fields: Any) -> None:
        self.deliver({"kind": kind, "t": time.time(), "at": time.monotonic(), **fields})

    def say(self, text: str) -> None:
        if self.announces:
            self.run.output.say(text)

    @property
    def announces(self) -> bool:
        """With a supervisor for each task, only one a node prints what they have agreed on."""
        team = self.memory.get("cluster", {})
        return not (team.get("follower") and team.get("leads_node") is False)

    def warn(self, finding: Finding, key: str = "") -> None:
        key = f"{finding.kind}:{key}"
        if not self.run.recorder.has_finding(key):
            self.say(render_finding(finding))
        self.record("finding", key=key, finding=asdict(finding))

    def end_attempt(self, verdict: Verdict, began_at: float | None = None) -> None:
        self.ordered_end = self.ordered_end or (verdict, began_at or time.monotonic())

    def ask(self, pid: int, kind: str, **fields: Any) -> None:
        self.run.hub.send(pid, kind, **fields)

    def stack_of(self, pid: int) -> list[Frame]:
        return dumps.request_stack(self.run.private_folder, pid)

    def wait_for(self, condition: Callable[[], object], timeout: float) -> bool:
        stopped_already = self.stop_signal is not None
        self.handle_until(lambda: condition() or self.stop_now or (self.stop_signal and not stopped_already), timeout)
        return bool(condition())

    def feature(self, kind: type[F]) -> F | None:
        return self.features.get(kind)

    def report(self) -> Report:
        return self.run.recorder.report()

    def write_file(self, name: str, content: Json) -> None:
        self.run.recorder.write_file(name, content)

    def remember(self, at_once: bool = False) -> None:
        if self.watched:
            self.run.memories.keep(self.command, self.memory, at_once)

    def flush(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while not (self.run.recorder.idle and self.run.output.drained) and time.monotonic() < deadline:
            time.sleep(0.005)

    # Starting.

    def new_launch(self) -> str:
        self._launches += 1
        return f"{self.name}:{self._launches}"

    def command_for(self, plan: Plan, launch: str) -> Command:
        number, folder = self.attempt.number, self.run.private_folder
        return command_for_attempt(self.command, plan, self.settings, number=number, launch=launch, directory=folder)

    def order_start(self, command: Command, launch: str) -> None:
        self.holder.send("start", launch=launch, executable=command.executable, argv=command.argv, env=command.env)

    def abandon(self, outlives_us: bool) -> None:
        """From the main thread: have the holder see the command out, and start it if that has yet to be done."""
        command = self.command
        start = {"executable": command.executable, "argv": command.argv, "env": {**command.env, state.INSIDE: "sealed"}}
        # Without us, a continued job would begin at step 0, over its checkpoints.
        may_start = not (self.continues or self.run.memories.lost or self.run.stop_signal)
        failed = self.attempt.fault_at is not None
        self.holder.send("release", launch=self.launch, failed=failed, outlives=outlives_us, start=may_start and start)
        self.emit("abandoned")

    def start_attempt(self, plan: Plan, watch: bool) -> None:
        if self._rewinds_input:  # only now: a spare shares the offset with the attempt that was running
            self.holder.send("rewind")
            self.handle_until(lambda: self.attempt.latest("rewound") or self.holder_gone, _REWIND_WAIT)
        self.attempt = AttemptState(self.run.recorder.next_attempt_number() if watch else 0, plan, time.monotonic())
        self.ordered_end, self.end_by = None, math.inf
        self._awaiting_leave.clear()
        self.signalled.clear()
        self.cleaning_up.clear()
        self.run.output.remove_reader(self.output_log.feed)
        self.output_log = OutputLog(self.settings, self.say)
        if watch or self.command.kind == "script":
            self.run.output.add_reader(self.output_log.feed)
        self.launch = next(filter(None, self.features.call("start_attempt", plan)), "")
        if not self.launch:
            self.launch = self.new_launch()
            self.order_start(self.command_for(plan, self.launch), self.launch)
        if watch:
            self.begin_watching()

    def begin_watching(self) -> None:
        """Put the attempt on record: a launcher's from its start, any other command's once it turns out to matter."""
        attempt = self.attempt
        if not attempt.number:
            attempt.number = self.run.recorder.next_attempt_number()
            self.run.output.remove_reader(self.output_log.feed)
            self.run.output.add_reader(self.output_log.feed)
        if not self.watched:
            self.watched = True
            self.run.close_ended_stages()
            training = [stage for stage in self.run.inner_stages if stage.watched]
            for stage in training if len(training) > 1 else ():
                stage.shares_output = True
        self.record(
            "attempt_started",
            started=wall_time(attempt.started),
            resumed_from=attempt.plan.checkpoint,
            changes=dict(attempt.plan.changes),
            command=self.command.argv,
        )
        self.features.load(*features.OF_A_NODE, *features.REPORTERS)
        if placement.is_in_cluster(self.command):
            # A Python command inside a script turns out only now to be one of srun's tasks.
            is_task = self.command.kind == "python" and self.saw_ranks
            self.features.load(*[features.TEAM] * is_task, features.SCHEDULER)
        self.features.call("attempt_started")
        while self._before_watching:
            self._pass_on(self._before_watching.popleft())

    # Events.

    def deliver(self, event: Event) -> None:
        """From any thread."""
        if event["kind"] == "started":  # perhaps after Ctrl-C, and so untouched by it
            event["late"] = self.run.is_being_stopped
        if event["kind"] == "secrets":  # goes no further
            self.redactor.learn(event.get("environment", {}), variables=event.get("variables", ()))
        elif event["kind"] != "pulse" or self._events.qsize() < _MOST_QUEUED:
            self._events.put(event)

    def forget_events(self) -> None:
        self._events = queue.SimpleQueue()

    def record(self, kind: str, **fields: Any) -> None:
        self.run.recorder.record({"kind": kind, "t": time.time(), "attempt": self.attempt.number, **fields})

    def handle_until(
        self, condition: Callable[[], object], timeout: float, on_tick: Callable[[float], None] | None = None
    ) -> bool:
        """Handle events until `condition` holds or time is up. With `on_tick`, it is checked only after either."""
        deadline = time.monotonic() + timeout
        while True:
            self.turns += 1
            with contextlib.suppress(queue.Empty):
                for _ in range(self._events.qsize()):
                    self._handle(self._events.get_nowait())
            now = time.monotonic()
            if condition():
                return True
            if self._awaiting_leave and not self.holds_launcher and not self.saving():
                while self._awaiting_leave:
                    self._give_leave(self._awaiting_leave.popitem()[1])
            if now >= deadline:
                return False
            if on_tick is not None and now >= self._next_tick:
                self._next_tick = (now - _TICK_OFFSET) // 1 + 1 + _TICK_OFFSET
                on_tick(now)
                continue
            patient = on_tick is not None and not self._awaiting_leave
            with contextlib.suppress(queue.Empty):
                self._handle(self._events.get(timeout=min(deadline, self._next_tick if patient else now + 0.01) - now))

    def _give_leave(self, request: Event) -> None:
        target = request["target"]
        is_second = target in self.signalled and request["signal"] in signals.STOP_SIGNALS
        self.ask(request["pid"], "leave_given", target=target, sent=is_second)
        self._note_signal(target, request["signal"], whole_group=True)

    def saving(self) -> bool:
        return not self.stop_now and any(self.features.call("saving", time.monotonic()))

    def _handle(self, event: Event) -> None:
        kind = event["kind"]
        if kind == "abandoned":
            raise Abandoned
        if event.get("launch", self.launch) != self.launch:
            if kind == "signal_sent":
                self.ask(event["pid"], "leave_given", target=event["target"], sent=False)
            self.features.call("on_other_launch", event)
            return
        if kind == "signal_sent" and event["role"] == "launcher":
            self._awaiting_leave[event["pid"]] = event
        elif kind == "signal_sent" and event["target"] in self.attempt.processes:
            self._note_signal(event["target"], event["signal"])
        elif kind == "holder_gone":
            self.holder_gone = True
        elif kind == "probe_error" and event["where"] not in self._probe_errors:
            self._probe_errors.add(event["where"])
            self.say(f"the probe's {event['where']} failed; the job goes on: {event['error']}")
        try:
            self.attempt.apply(event)
        except (KeyError, TypeError):
            return  # not from our probe, or not from this version of it
        if self.watched:
            self._pass_on(event)
        elif kind != "pulse":
            self._before_watching.append(event)
        if kind == "rank":
            self.saw_ranks = True
            if not self.watched:
                self.begin_watching()
        elif kind == "signal":
            self._on_signal(event["signal"], event["delivered"], event.get("from_script", False))
        elif kind == "started":
            self._rewinds_input |= event.get("rewinds", False)
            self._started_late = event["late"]
            while self._unpassed:
                self._pass_signal_on(*self._unpassed.pop(0))
        elif kind == "first_step" and event["pid"] in self.signalled and not tree.handles(event["pid"], signal.SIGTERM):
            self.signal(event["pid"], signal.SIGTERM)  # an import has swallowed its KeyboardInterrupt

    def _pass_on(self, event: Event) -> None:
        if is_worth_keeping(event):
            self.run.recorder.record({**event, "attempt": self.attempt.number})
        self.features.call("on_event", event)

    def _on_signal(self, number: int, delivered: bool, from_script: bool) -> None:
        stops = number in signals.STOP_SIGNALS
        if stops and self.stop_signal is not None:
            self.stop_now |= signals.is_second_ctrl_c(number, self.stop_at)
            return
        if (number == signal.SIGTERM or not stops) and any(self.features.call("takes_signal", number)):
            return
        if stops and not from_script and self._is_detached_helper():
            return
        if stops and from_script:  # as by `timeout`: the script is in charge, and sees what it would have seen
            self.ended_by_script = True
        elif stops:
            self.stop_signal, self.stop_at = number, time.monotonic()
            self.emit("stop_requested", signal=number)
        if self.attempt.root_pid is None:
            self._unpassed.append((number, False))
        elif self.attempt.status is None:
            self._pass_signal_on(number, delivered and not self._started_late)

    def _is_detached_helper(self) -> bool:
        """Such as `nohup python upload.py &` in a script, which no signal to that script would have reached."""
        is_helper = self.name != "0" and not self.watched and not has_torch(self.attempt.root_pid or 0)
        return is_helper and leftovers.is_detached(self.holder.pid)

    def _pass_signal_on(self, number: int, delivered: bool) -> None:
        root = self.attempt.root_pid or 0
        if number not in signals.STOP_SIGNALS:
            if not (delivered and signals.is_in_our_group(root)):
                self.signal(root, number)
            return
        if tree.ignores(self.holder.pid, number):  # as a shell has SIGINT for what it puts in the background
            number, delivered = signal.SIGTERM, False
        holders = {stage.holder.pid for stage in self.run.inner_stages}  # their stages get the signal themselves
        for pid in signals.polite_targets(root):
            if not tree.ignores(pid, number):
                self.cleaning_up.add(pid)
            # `timeout` and `setsid` take their command out of the group that Ctrl-C reaches.
            if pid not in holders and not (delivered and signals.is_in_our_group(pid)):
                self.signal(pid, number)
        for rank in self.attempt.live_ranks if delivered else ():
            if signals.is_in_our_group(rank.pid) and not tree.ignores(rank.pid, number):
                self._note_signal(rank.pid, number)

    # Processes.

    def processes(self) -> list[int]:
        if not self.holder_gone:
            return tree.descendants(self.holder.pid, without=self.spared | self.left_alone)
        known = [pid for pid, process in self.attempt.processes.items() if process.alive]
        roots = {*known, *([self.attempt.root_pid] if self.attempt.root_pid and self.attempt.status is None else [])}
        return [pid for root in roots if tree.is_running(root) for pid in (root, *tree.descendants(root))]

    def signal(self, pid: int, number: int) -> None:
        if pid in self.attempt.processes and number in (*signals.STOP_SIGNALS, signal.SIGKILL):
            self.attempt.processes[pid].signals.setdefault(number, time.monotonic())
        self._note_signal(pid, number)
        tree.send(pid, number)

    def _note_signal(self, pid: int, number: int, whole_group: bool = False) -> None:
        if number in (*signals.STOP_SIGNALS, signal.SIGKILL):
            members = [rank.pid for rank in self.attempt.live_ranks if whole_group and tree.group_of(rank.pid) == pid]
            for member in (pid, *members):
                self.signalled.setdefault(member, time.monotonic())


def is_worth_keeping(event: Event) -> bool:
    if event["kind"] in ("hello", "gone") and event["role"] == "worker":  # they come and go with every epoch
        return bool(event.get("status"))
    is_reading = event["kind"] in ("pulse", "checkpoint_declared") or event["kind"].endswith("_sample")
    return not is_reading and not event.get("unrecorded")
