import json
import os
import time
from types import SimpleNamespace

import pytest

from rankwatch.model import Report, Verdict
from rankwatch.recover.plan import Plan
from rankwatch.redaction import Redactor
from rankwatch.settings import Settings
from rankwatch.watch.state import AttemptState


class ScriptedJob:
    """Drives one feature as the attempt loop does, with events that the test makes up."""

    def __init__(self, run_dir, feature, host="node1", env=None, **settings):
        run_dir.mkdir(parents=True, exist_ok=True)
        self.run_dir, self.host = run_dir, host
        self.settings = Settings(**settings)
        self.command = SimpleNamespace(env={**os.environ, **(env or {})}, argv=["train.py"])
        self.redactor = Redactor({**self.command.env, "WEBHOOK": self.settings.notify_webhook or ""}, [])
        self.memory, self.said, self.emitted = {}, [], []
        self.record = Report("running", Verdict("none"))
        self.now = time.monotonic()
        self.attempt = AttemptState(1, Plan(), self.now)
        self.feature = feature(self)

    def report(self):
        return self.record

    def say(self, text):
        self.said.append(text)

    def emit(self, kind, **fields):
        self.emitted.append(kind)

    def write_file(self, name, content):
        (self.run_dir / f"{name}.new").write_text(json.dumps(content, allow_nan=False))
        (self.run_dir / f"{name}.new").replace(self.run_dir / name)

    def read(self, name):
        return json.loads((self.run_dir / name).read_text())

    def begin(self, number=1, ranks=(0, 1), checkpoint=None, step=0):
        self.memory["checkpoints"] = {"base_step": step}
        self.attempt = AttemptState(number, Plan(checkpoint=checkpoint), self.now)
        self.feature.attempt_started()
        for rank in ranks:
            self.from_rank(rank, "hello", parent=1, executable="python")
            facts = {"local_rank": rank, "world_size": len(ranks), "arguments": [], "cwd": "/", "variables": {}}
            self.from_rank(rank, "rank", script="/code/train.py", **facts)

    def event(self, kind, **fields):
        event = {"kind": kind, "t": time.time(), "at": self.now, **fields}
        self.attempt.apply(event)
        self.feature.on_event(event)

    def from_rank(self, rank, kind, **fields):
        self.event(kind, pid=1000 + rank, role="rank", rank=rank, **fields)

    def advance(self, seconds, steps):
        self.now += seconds
        for rank in self.attempt.ranks:
            self.from_rank(rank, "pulse", progress={"steps": steps})
        self.feature.tick(self.now)

    def end(self, attempt):
        self.record.attempts.append(attempt)
        self.feature.attempt_recorded()

    def finish(self, outcome, verdict=None):
        self.record.outcome, self.record.verdict = outcome, verdict or Verdict("none")
        self.feature.close()


@pytest.fixture
def scripted_job(tmp_path):
    jobs = []

    def make(feature, folder="run", **options):
        jobs.append(ScriptedJob(tmp_path / folder, feature, **options))
        return jobs[-1]

    yield make
    for job in jobs:
        job.finish("stopped")
