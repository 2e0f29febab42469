"""One run of the supervisor: the keeper, the stages, signals, and the outcome."""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import threading
import time
from dataclasses import replace
from typing import Callable

from rankwatch import __version__
from rankwatch.cluster.placement import complete, place
from rankwatch.launch import signals
from rankwatch.launch.background import Background
from rankwatch.launch.command import Command, recognise
from rankwatch.launch.keeper import make_private_folder, start_keeper
from rankwatch.launch.output import Output
from rankwatch.loop import AttemptLoop, Phase
from rankwatch.model import SCHEMA
from rankwatch.outcome import conclude
from rankwatch.probe import commands, state, tree
from rankwatch.recover.memories import Memories
from rankwatch.redaction import Redactor
from rankwatch.report.recorder import Recorder
from rankwatch.settings import Settings
from rankwatch.stage import Stage
from rankwatch.watch.hub import Connection, Hub
from rankwatch.watch.state import Event

_UNMENTIONED_WAIT = 2.5
_RECORDER_GRACE = 10.0


class Run:
    def __init__(self, command: Command, settings: Settings) -> None:
        self.settings = settings
        self.host = os.environ.get("SLURMD_NODENAME") or os.uname().nodename
        self.cwd = command.cwd
        command = complete(command)
        placement = place(command, settings)
        self._command = replace(command, env={**command.env, state.PLACE: commands.place_in_job(command.env)})
        self._continued = placement.continued
        self.output = Output()
        self._redactor = Redactor({**command.env, "WEBHOOK": settings.notify_webhook or ""}, command.argv)
        self.recorder = Recorder(placement.folder, self._redactor, self.output.say, placement.continued)
        self.memories = Memories(self.recorder, placement.continued)
        self._loops: dict[str, AttemptLoop] = {}
        self._ended: list[AttemptLoop] = []  # in the order in which they ended
        self._unclosed: list[Stage] = []
        self._lock = threading.Lock()
        self._stages_begun = 0
        self._stop_signal: int | None = None
        self._signals_to_stop = 0

    def supervise(self) -> int:
        """Run the command to its end, restarts included. Returns the exit status."""
        self.private_folder = make_private_folder()
        self._keeper, keeper_socket = start_keeper(self.output, self.private_folder)
        _raise_file_limit()
        self.hub = Hub(self.private_folder, self._introduce)
        self._witness = signals.Witness()
        signal_pipe = signals.catch_signals()
        self.hub.watch(signal_pipe, lambda: self._on_signals(os.read(signal_pipe, 256)))
        woken, self._wake = os.pipe()
        self.hub.watch(woken, lambda: os.read(woken, 256))
        self.output.start()
        self._record_start()
        keeper = self.hub.add(keeper_socket, self._keeper)
        root = self._begin_stage(self._command, keeper)
        self.recorder.start()

        self._serve_until(lambda: root in self._ended)
        self._wait_for_background(root)
        self._serve_until(lambda: not self._loops, _RECORDER_GRACE)
        self._serve_until(lambda: self.output.drained or (self._signals_to_stop > 0 and self.output.blocked))
        status = conclude(self, root, self._ended, self._stop_signal)
        self.close_ended_stages()
        self._serve_until(lambda: self.recorder.idle, _RECORDER_GRACE)
        self._serve_until(lambda: self.output.drained or (self._signals_to_stop > 0 and self.output.blocked))
        signals.ignore_signals()
        keeper.send("finish", status=0)
        self._witness.close()
        tree.send(self._keeper, signal.SIGCONT)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(self._keeper, 0)
        return status

    def _record_start(self) -> None:
        self.recorder.record(
            {
                "kind": "run_started",
                "schema": SCHEMA,
                "t": time.time(),
                "version": __version__,
                "host": self.host,
                "pid": os.getpid(),
                "command": self._command.argv,
                "cwd": self._command.cwd,
                "continued": self._continued,
            }
        )

    def _serve_until(self, condition: Callable[[], object], timeout: float | None = None) -> None:
        deadline = None if timeout is None else time.monotonic() + timeout
        while not condition() and (deadline is None or time.monotonic() < deadline):
            # While a stage runs, its end wakes us; other conditions have to be looked at.
            self.hub.poll(5.0 if "0" in self._loops else 0.005)

    def _wait_for_background(self, root: AttemptLoop) -> None:
        background, began, told = Background(self._keeper), time.monotonic(), False
        while self._stop_signal is None and background.is_busy(self.is_training_inside):
            if time.monotonic() - began > _UNMENTIONED_WAIT:
                if root.stage.command.kind == "launcher":
                    break
                if not told:
                    self.output.say("the command has ended; waiting for the training that it may have left running")
                told = True
            self.hub.poll(0.5 if told else 0.02)
        self._serve_until(lambda: not self.is_training_inside)
        left = tree.descendants(self._keeper)
        if left and self._stop_signal is None:
            names = sorted({" ".join(tree.command_of(pid))[:60] for pid in left} - {""})
            self.output.say(f"ending what the command left running: {'; '.join(names[:3])}")
        for stage in self.inner_stages:
            stage.ended_by_script = True
        tree.kill_descendants(self._keeper)

    # Stages.

    def _introduce(self, connection: Connection, message: Event) -> None:
        if message["kind"] == "stage":
            self._redactor.learn(message["env"], message["argv"])
            command = recognise(message["argv"], message.pop("env"), message["cwd"], message["executable"])
            self._begin_stage(complete(command), connection)
        elif loop := self._loops.get(str(message.get("launch")).partition(":")[0]):
            connection.deliver = loop.stage.deliver

    def _begin_stage(self, command: Command, holder: Connection) -> AttemptLoop:
        stage = Stage(self, str(self._stages_begun), command, holder)
        launchers_own = command.option("max-restarts") or ""
        if launchers_own.isdecimal() and "max_restarts" not in self.settings.given:
            stage.settings = replace(self.settings, max_restarts=int(launchers_own))
        self._loops[stage.name] = loop = AttemptLoop(stage, outermost=not self._stages_begun)
        self._stages_begun += 1
        holder.deliver = stage.deliver
        threading.Thread(target=self._run_stage, args=(loop,), name=f"stage {stage.name}", daemon=True).start()
        return loop

    def _run_stage(self, loop: AttemptLoop) -> None:
        stage = loop.stage
        try:
            loop.run()
        except Exception as error:
            loop.step_aside(error)
        finally:
            self.output.remove_reader(stage.output_log.feed)
            stage.features.call("finished")
            if stage.watched or stage.name == "0":
                self._unclosed.append(stage)
            with self._lock:
                # Of the commands that were not training, only the last can matter to the outcome.
                kept = [other for other in self._ended if other.stage.watched or "0" in (other.stage.name, stage.name)]
                self._ended = [*kept, loop]
            if stage.name != "0":
                stage.holder.send("finish", status=loop.result.status)
            del self._loops[stage.name]
            os.write(self._wake, b".")

    def close_ended_stages(self) -> None:
        """Put off until the next stage or the run's end, so that the last one's features learn the outcome."""
        while self._unclosed:
            self._unclosed.pop().features.call("close")

    @property
    def saw_ranks(self) -> bool:
        return any(loop.stage.saw_ranks for loop in (*self._ended, *list(self._loops.values())))

    @property
    def inner_stages(self) -> list[Stage]:
        """The commands now running inside the one that we were given."""
        return [loop.stage for name, loop in list(self._loops.items()) if name != "0" and loop.phase is not Phase.DONE]

    @property
    def is_training_inside(self) -> bool:
        return any(stage.watched for stage in self.inner_stages)

    # Signals.

    def _on_signals(self, numbers: bytes) -> None:
        for number in numbers:
            if number == signal.SIGWINCH:
                self.output.copy_window_size()
            elif number == signal.SIGTSTP:
                self._suspend()
            else:
                self._pass_on_signal(number)

    def _pass_on_signal(self, number: int) -> None:
        if number in signals.STOP_SIGNALS:
            self._stop_signal = self._stop_signal or number
            self._signals_to_stop += 1
        delivered = self._witness.got(number)
        loops = list(self._loops.values())
        if number not in signals.STOP_SIGNALS and len(loops) > 1:
            # Such a signal is for the script if it has a trap, and else for what it runs.
            root = self._loops["0"].stage.attempt.root_pid if "0" in self._loops else None
            trapped = root is not None and signals.is_trapped_by_shell(root, number)
            loops = [loop for loop in loops if (loop.stage.name == "0") == trapped]
        for loop in reversed(loops):
            loop.stage.emit("signal", signal=number, delivered=delivered)

    def _suspend(self) -> None:
        """Ctrl-Z. The terminal stops only its own process group, and ranks are not in that."""
        stages = [loop.stage for loop in list(self._loops.values())]
        holders = {stage.holder.pid for stage in stages}
        job = [pid for pid in tree.descendants(self._keeper) if pid not in holders]
        for stage in stages:
            stage.emit("suspended")
        for pid in job:
            tree.send(pid, signal.SIGSTOP)
        self.recorder.record({"kind": "suspended", "t": time.time()})
        self.recorder.flush(0.5)
        signals.suspend_self()
        self.recorder.record({"kind": "continued", "t": time.time()})
        for pid in job:
            tree.send(pid, signal.SIGCONT)
        self.output.copy_window_size()
        for stage in stages:
            stage.emit("continued")


def _raise_file_limit() -> None:
    """For a connection to each rank and worker. The keeper has been forked, so the job keeps its own limit."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65536) if hard > 0 else 65536, hard))
