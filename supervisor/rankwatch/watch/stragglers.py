"""Warn of a rank that keeps the others on its node waiting."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping

from rankwatch.diagnose import stragglers
from rankwatch.diagnose.stragglers import Reading, Sample
from rankwatch.feature import Feature, Job
from rankwatch.watch.state import Process

_FRESH = 1.0
_MOST_SAMPLES_OF_A_STEP = 5  # a long pause on one rank, such as an evaluation, is not straggling
_JUDGE_EVERY = 5
_UPDATE_EVERY = 600.0  # seconds; each update goes to the journal


class TrainingSampler:
    def __init__(self) -> None:
        self._steps = 0
        self._samples_of_step = 0

    def read(self, ranks: Mapping[int, Process], now: float) -> dict[int, Reading]:
        """Empty unless every rank is training and has just been heard from."""
        if not ranks or not all(_is_training(process, now) for process in ranks.values()):
            return {}
        steps = min(process.steps for process in ranks.values())
        self._samples_of_step = self._samples_of_step + 1 if steps == self._steps else 1
        self._steps = steps
        if self._samples_of_step > _MOST_SAMPLES_OF_A_STEP:
            return {}
        return {rank: _reading(process) for rank, process in ranks.items()}


def _is_training(process: Process, now: float) -> bool:
    pulse = process.pulse
    in_a_group = pulse.get("groups") and "blocked" in pulse
    return bool(process.steps and in_a_group and not pulse.get("saving") and now - pulse["at"] <= _FRESH)


def _reading(process: Process) -> Reading:
    pulse = process.pulse
    waited = (pulse.get("data") or {}).get("waited", 0.0)
    return Reading(pulse["counted_at"], process.steps, pulse["groups"], waited, pulse["blocked"])


class StragglerWatch(Feature):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.attempt_started()

    def attempt_started(self) -> None:
        self._samples: deque[Sample] = deque(maxlen=stragglers.WINDOW)
        self._taken = 0
        self._quiet_until = 0.0
        self._sampler = TrainingSampler()

    def tick(self, now: float) -> None:
        readings = self._sampler.read(self.job.attempt.ranks, now)
        if len(readings) < 2:
            return
        if self._samples and self._samples[-1].readings.keys() != readings.keys():
            self._samples.clear()
        self._samples.append(stragglers.sample(readings, self._step_seconds(readings)))
        self._taken += 1
        due = self._taken % _JUDGE_EVERY == 0 and now >= self._quiet_until
        if due and (finding := stragglers.find_straggler(list(self._samples))):
            self.job.warn(finding, str(finding.ranks[0]))
            self._quiet_until = now + _UPDATE_EVERY

    def _step_seconds(self, readings: dict[int, Reading]) -> float:
        if not self._samples:
            return 0.0
        rank, latest = next(iter(readings.items()))
        first = self._samples[0].readings[rank]
        return (latest.at - first.at) / max(latest.steps - first.steps, 1)
