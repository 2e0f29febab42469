"""Warn of a rank that keeps the others on its node waiting."""

from __future__ import annotations

from collections import deque

from rankwatch.diagnose import stragglers
from rankwatch.diagnose.stragglers import Reading, Sample
from rankwatch.feature import Feature, Job

_FRESH = 1.0
_MOST_SAMPLES_OF_A_STEP = 5  # a long pause on one rank, such as an evaluation, is not straggling
_JUDGE_EVERY = 5
_UPDATE_EVERY = 600.0  # seconds; each update goes to the journal


class StragglerWatch(Feature):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.attempt_started()

    def attempt_started(self) -> None:
        self._samples: deque[Sample] = deque(maxlen=stragglers.WINDOW)
        self._taken = 0
        self._quiet_until = 0.0
        self._steps = 0
        self._samples_of_step = 0

    def tick(self, now: float) -> None:
        readings = self._readings(now)
        if len(readings) < 2:
            return
        steps = min(reading.steps for reading in readings.values())
        self._samples_of_step = self._samples_of_step + 1 if steps == self._steps else 1
        self._steps = steps
        if self._samples_of_step > _MOST_SAMPLES_OF_A_STEP:
            return
        if self._samples and self._samples[-1].readings.keys() != readings.keys():
            self._samples.clear()
        self._samples.append(stragglers.sample(readings, self._step_seconds(readings)))
        self._taken += 1
        due = self._taken % _JUDGE_EVERY == 0 and now >= self._quiet_until
        if due and (finding := stragglers.find_straggler(list(self._samples))):
            self.job.warn(finding, str(finding.ranks[0]))
            self._quiet_until = now + _UPDATE_EVERY

    def _readings(self, now: float) -> dict[int, Reading]:
        """Empty unless every rank is training and has just been heard from."""
        readings = {}
        for rank, process in self.job.attempt.ranks.items():
            pulse = process.pulse
            if (
                not (process.steps and pulse.get("groups") and "blocked" in pulse)
                or pulse.get("saving")
                or now - pulse["at"] > _FRESH
            ):
                return {}
            waited = (pulse.get("data") or {}).get("waited", 0.0)
            readings[rank] = Reading(pulse["counted_at"], process.steps, pulse["groups"], waited, pulse["blocked"])
        return readings

    def _step_seconds(self, readings: dict[int, Reading]) -> float:
        if not self._samples:
            return 0.0
        rank, latest = next(iter(readings.items()))
        first = self._samples[0].readings[rank]
        return (latest.at - first.at) / max(latest.steps - first.steps, 1)
