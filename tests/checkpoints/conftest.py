"""A workbench: the real probe in forked ranks, and the real features, without paying for a launcher or an import."""

import contextlib
import json
import os
import select
import signal
import socket
import sys
import time
import traceback
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from rankwatch.launch.command import Command
from rankwatch.model import Verdict
from rankwatch.probe.commands import edit_arguments
from rankwatch.recover import policy
from rankwatch.recover.files import Files
from rankwatch.recover.plan import Plan
from rankwatch.recover.reruns import Reruns
from rankwatch.recover.resume import Resume
from rankwatch.settings import Settings
from rankwatch.watch.state import AttemptState


@dataclass
class Rank:
    """What a script on the bench is given."""

    number: int
    deaths: list = field(default_factory=list)  # how many more chances to die it lets pass
    sync: object = None

    def may_die(self):
        if self.deaths:
            self.deaths[0] -= 1
            if self.deaths[0] < 0:
                self.die()

    def die(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def barrier(self):
        self.sync("barrier")


class Bench:
    """Stands in for the attempt loop. Ranks wait for each event to be handled, so a run is repeatable."""

    def __init__(self, folder, memory=None, attentive=True, **settings):
        self.folder = Path(folder)
        self.settings = Settings(**settings, given=frozenset(settings))
        self.stdin = os.devnull
        self.command = Command(["python", "train.py"], sys.executable, {}, str(folder), "python", None, 2)
        self.run_dir, self.probe_dir = self.folder / "run", self.folder / ".rankwatch-probe"
        for path in (self.run_dir, self.probe_dir):
            path.mkdir(parents=True, exist_ok=True)
        self.memory = json.loads(json.dumps(memory or {}))
        self.attempt = AttemptState(0, Plan(), time.monotonic())
        self.attentive = attentive  # or it looks at the disk only once the ranks are dead
        self.stop_signal = self.ordered = None
        self.said, self.findings, self.emitted, self.arguments = [], [], [], []
        self._unhandled = []
        self.plan = Plan()
        self.recorded, self.policy = [], policy.Record()
        self.resume = Resume(self)
        self.features = [self.resume, Files(self), Reruns(self)]

    def feature(self, kind):
        return next(feature for feature in self.features if isinstance(feature, kind))

    def record(self, kind, **fields):
        self.recorded.append({"kind": kind, **fields})

    def call(self, hook, *arguments):
        for feature in self.features:
            getattr(feature, hook)(*arguments)

    def emit(self, kind, **fields):
        event = {"kind": kind, "t": time.time(), "at": time.monotonic(), **fields}
        assert kind != "feature_error", fields["traceback"]
        self.emitted.append(event)
        self._unhandled.append(event)

    def say(self, text):
        self.said.append(text)

    def warn(self, finding, key=""):
        self.findings.append(finding)

    def ask(self, pid, kind, **fields):
        pass

    def end_attempt(self, verdict, began_at=None):
        self.ordered = verdict

    def handle(self, event):
        assert event["kind"] != "probe_error", f"{event['where']}: {event['error']}"
        self.attempt.apply(event)
        self.call("on_event", event)

    def tick(self, now=None):
        self.resume.tick(now or time.monotonic())
        tracker = self.resume._tracker
        with tracker._lock:
            tracker._run_tasks()
            tracker._remember()
        while self._unhandled:
            self.handle(self._unhandled.pop(0))

    def run(self, script, *arguments, ranks=1, die_after=None, victim=0, on_event=None):
        """One attempt. Returns the ranks' exit statuses."""
        import torch

        torch.optim.SGD([torch.zeros(1)], lr=1)  # its imports are paid for once, here
        self.attempt = AttemptState(self.attempt.number + 1, self.plan, time.monotonic())
        self.call("attempt_started")
        self.arguments = edit_arguments(list(arguments), self.plan.arguments or {})
        links = {}
        for number in range(ranks):
            ours, theirs = socket.socketpair()
            pid = os.fork()
            if not pid:
                for link in (*links, ours):
                    link.close()
                deaths = [die_after] if die_after is not None and number == victim else []
                self._be_rank(script, Rank(number, deaths), ranks, theirs)
            theirs.close()
            links[ours] = (pid, number)
        try:
            with contextlib.nullcontext() if self.attentive else self.resume._tracker._lock:
                return self._serve(links, on_event)
        finally:
            for pid, _ in links.values():
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)

    def _serve(self, links, on_event):
        statuses, waiting = {}, []
        while links:
            ready = select.select(list(links), [], [], 200)[0]
            assert ready, "the ranks fell silent"
            link = ready[0]
            pid, number = links[link]
            line = b""
            with contextlib.suppress(ConnectionResetError):
                while not line.endswith(b"\n") and (data := link.recv(1 << 20)):
                    line += data
            common = {"pid": pid, "role": "rank", "rank": number, "t": time.time(), "at": time.monotonic()}
            if not line:
                statuses[number] = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
                if statuses[number] and self.attempt.fault_at is None:
                    self.attempt.fault_at = time.monotonic()
                self.handle({**common, "kind": "gone", "status": statuses[number]})
                del links[link]
                link.close()
            elif (event := json.loads(line))["kind"] == "barrier":
                waiting.append(link)
            else:
                self.handle({**common, **event})
                if self.attentive:
                    self.tick()
                if on_event:
                    on_event(event)
                link.send(b".")
            if waiting and len(waiting) == len(links):
                for link in waiting:
                    link.send(b"!" if statuses else b".")
                waiting = []
        return [statuses[number] for number in sorted(statuses)]

    def _be_rank(self, script, rank, world_size, connection):
        status = 1
        try:
            from rankwatch.probe import crashes, data, file_log, link, protect, resume, saves, state, steps, trainings

            def send(kind, **fields):
                connection.sendall(json.dumps({"kind": kind, **fields}).encode() + b"\n")
                if connection.recv(1) != b".":
                    os._exit(2)  # a peer is dead

            def emit(kind, **fields):
                if kind == "save_sample":
                    rank.may_die()
                send(kind, **fields)

            os.chdir(self.folder)
            sys.argv = ["train.py", *self.arguments]
            rank.sync, link.emit = send, emit
            state.role, state.rank, state.directory = "rank", rank.number, str(self.probe_dir)
            state.first_cwd, file_log._launch = str(self.folder), f"0:{self.attempt.number}"
            settings = {"protect_checkpoints": self.settings.protect_checkpoints}
            state.plan.update(self.plan.probe, attempt=1, checkpoint=self.plan.checkpoint, settings=settings)
            os.environ.update(GROUP_RANK="0", RANKWATCH_CHECKPOINT=self.plan.checkpoint or "")
            from rankwatch.probe import commands

            commands._own_command[:] = ["python", *sys.argv]
            send("hello", parent=0, executable="", launch=file_log._launch)
            identity = {"local_rank": rank.number, "script": "train.py", "arguments": self.arguments, "variables": {}}
            send("rank", world_size=world_size, cwd=str(self.folder), **identity)
            for part in (resume, steps, trainings, data, saves):
                part.install()
            protect.set_place({"folder": str(self.run_dir / "kept")})
            try:
                script(rank)
            except Exception as error:
                crashes.report(error)
                raise
            finally:
                send("pulse", progress={"steps": state.steps, "batches": state.batches})
            send("exiting")
            status = 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)

    def decide(self, cause="killed", carry_out=True, ranks=()):
        """What the loop does after a fault. Returns the verdict and the plan."""
        verdict = self.resume.refine(Verdict(cause, list(ranks)))
        self.plan = Plan()
        self.call("prepare", verdict, self.plan)
        if carry_out and self.plan.action != "stop":
            self.call("carry_out", self.plan)
        return verdict, self.plan

    def supervise(self, script, *arguments, most=5):
        """Attempts of one rank until it ends well or the plan is to stop. Returns each one's cause."""
        causes = []
        for _ in range(most):
            (status,) = self.run(script, *arguments)
            self.handle({"kind": "exited", "child": 0, "status": status, "at": time.monotonic()})
            if not status and not self.ordered:
                causes.append("none")
                break
            cause = "user_exception" if self.attempt.ranks[0].exception else "killed" if status < 0 else "unknown"
            verdict, plan = self.decide(cause, carry_out=False, ranks=[0])
            causes.append(verdict.cause)
            self.ordered = None
            self.policy = policy.decide(verdict, plan, self.policy, max_restarts=3, made_progress=True)
            if plan.action == "stop":
                break
            self.call("carry_out", plan)
        self.call("finished")
        return causes

    @property
    def chosen(self):
        return self.plan.checkpoint and os.path.relpath(self.plan.checkpoint, self.folder)

    @property
    def skipped(self):
        return [finding.summary for finding in self.findings if finding.kind == "checkpoint_skipped"]

    @property
    def kept_copies(self):
        return sorted(path.name for path in self.run_dir.glob("kept/*"))


@pytest.fixture
def make_bench(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = []

    def make(name=".", **options):
        made.append(Bench(os.path.normpath(tmp_path / name), **options))
        return made[-1]

    yield make
    for bench in made:
        bench.resume._tracker.close(discard_copies=False)


@pytest.fixture
def bench(make_bench):
    return make_bench()
