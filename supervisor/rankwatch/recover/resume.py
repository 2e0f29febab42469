"""Restart from the last good checkpoint, and confirm that the script really did."""

from __future__ import annotations

import os
from functools import partial

from rankwatch.feature import Feature, Job
from rankwatch.model import Finding, Json, Verdict
from rankwatch.probe.keep import is_inside
from rankwatch.recover.checkpoints import aftermath, repair, verification
from rankwatch.recover.checkpoints.activity import SaveActivity
from rankwatch.recover.checkpoints.catalog import GONE, Catalog, Choice
from rankwatch.recover.checkpoints.handover import Handover, find_handover, is_further, probe_plan, what_resets
from rankwatch.recover.checkpoints.names import shown
from rankwatch.recover.checkpoints.record import Checkpoint, Grade
from rankwatch.recover.checkpoints.script_facts import ScriptFacts
from rankwatch.recover.checkpoints.shelf import Shelf
from rankwatch.recover.checkpoints.tracker import Tracker
from rankwatch.recover.plan import Plan
from rankwatch.text import duration
from rankwatch.watch.state import Event, wall_time

_MOST_CANDIDATES = 8
_MOST_REPORTED = 3
# Ranks that never wait for each other can go on saving long after a fault.
_LAST_SAVE_AFTER_FAULT = 5.0


class Resume(Feature):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._requeued = "checkpoints" in job.memory
        self._memory: Json = job.memory.setdefault("checkpoints", {})
        began = wall_time(job.attempt.started)
        # Every key is there from the start, since the tracker's thread writes while the loop's copies.
        blank = {"since": began - aftermath.CLOCK_SLACK, "catalog": {}, "script": {}, "furthest": None, "base_step": 0}
        self._memory.update({**blank, **self._memory})
        self._keep_in = os.path.join(os.path.abspath(job.run_dir), "kept")
        self._folder = job.settings.checkpoint_dir and os.path.abspath(
            os.path.join(job.command.cwd, job.settings.checkpoint_dir)
        )
        self._catalog = Catalog(Shelf(self._keep_in))
        self._catalog.load_json(self._memory["catalog"])
        self._catalog.within = {self._folder, os.path.realpath(self._folder)} if self._folder else set()
        self._tracker = Tracker(job, self._catalog, self._memory)
        self._script = ScriptFacts(job, self._memory["script"])
        self._activity = SaveActivity(job.settings.max_save_wait)
        self._loads = verification.Loads()
        self._choice = Choice(None)
        self._handover: Handover | None = None
        self._notes: list[str] = []
        self._verdict: Verdict | None = None  # the one that the catalog has been brought up to date with
        self._trained_for = 0.0
        self._ticked_at: float | None = None
        self._looked_at_start = self._warned = self._carried_out = self._corrupt_before = False

    # While the attempt runs.

    def attempt_started(self) -> None:
        self._tracker.start_attempt(self._memory["base_step"])
        self._activity = SaveActivity(self.job.settings.max_save_wait)
        self._loads, self._verdict, self._ticked_at = verification.Loads(), None, None
        self._looked_at_start = self._carried_out = False

    def on_event(self, event: Event) -> None:
        kind, attempt = event["kind"], self.job.attempt
        if kind == "save_sample":
            self._on_save(event)
        elif kind == "checkpoint_declared":
            self._look_at_start()
            self._tracker.ledger.declare(event)
            self._tracker.look_soon(event["at"])
        elif kind == "options_sample":
            self._script.on_options(event)
        elif kind == "rank":
            self._script.on_rank(event)
            self._catalog.survey.world_size = event["world_size"] or 1
            self.job.ask(event["pid"], "keep_in", folder=self._keep_in)
        elif kind == "exiting" and attempt.fault_at is None and self._ends_well(event["pid"]):
            self._tracker.ledger.move_on(event["pid"])
        elif kind == "checkpoint_read" and self._loads.read != self._planned:
            self._loads.read = event["path"]
        elif kind == "resume_ignored":
            self._loads.ignored = self._loads.ignored or event
        elif kind == "no_checkpoint":
            self.job.warn(Finding("no_checkpoint", [], event["summary"], [event["advice"]]))
        elif kind == "checkpoint_unprotected":
            self.job.say(f"{shown(event['path'])} is not protected while it is replaced: {event['why']}")
        elif kind == "exited" and not event["status"] and self._left_without_resuming():
            self.job.end_attempt(self._not_resumed("exited without training"))

    def tick(self, now: float) -> None:
        ledger = self._tracker.ledger
        ledger.age(now)
        self._tracker.look()
        if any(burst.open for burst in ledger.bursts):
            self.saving(now)  # to know later since when no bytes have moved
        if self.job.attempt.steps:
            self._look_at_start()
        if self.job.attempt.made_progress:
            self._trained_for += now - (self._ticked_at or now)
            self._ticked_at = now
        limit = self.job.settings.no_checkpoint_after
        if (
            not self._warned
            and not isinstance(limit, str)
            and self._trained_for > limit
            and 0 in self.job.attempt.ranks
        ):
            self._warned = True
            self._tracker.later(self._warn_if_nothing_saved)

    def saving(self, now: float) -> bool:
        attempt = self.job.attempt
        too_late = float("inf") if attempt.fault_at is None else attempt.fault_at + _LAST_SAVE_AFTER_FAULT
        return any(
            self._activity.can_finish(burst, attempt, now, self._tracker.more_to_come)
            for burst in self._tracker.ledger.bursts
            if burst.open or burst.began_at < too_late
        )

    def _on_save(self, event: Event) -> None:
        if event["op"] in ("loaded", "unloadable", "optimizer_loaded"):
            self._loads.apply(event)
        elif event["op"] == "training":
            self._memory["script"]["call"] = event["call"]
        else:
            if event["op"] == "begin" and (event["steps"] or event["role"] != "rank"):
                self._look_at_start()
                event = {**event, "steps": event["steps"] or self.job.attempt.steps or 0}
            self._tracker.on_save(event)

    def _ends_well(self, pid: int) -> bool:
        process = self.job.attempt.processes.get(pid)
        return process is not None and process.exception is None and not process.signals

    def _look_at_start(self) -> None:
        """Training has begun, so the script has loaded what it is going to."""
        if self._looked_at_start or not (self._loads.loaded or self._loads.read):
            return
        self._looked_at_start = True
        attempt, loads, chosen = self.job.attempt, self._loads, self._choice.checkpoint
        if attempt.plan.checkpoint is None:
            self._tracker.later(
                partial(self._catalog.add_inherited, dict(loads.loaded), loads.optimizer, self._memory["since"])
            )
        elif loads.read and loads.read != self._planned:
            self.job.say(f"the script chose to resume from {shown(loads.read)}")
            attempt.plan.checkpoint = loads.read
        elif (
            loads.read
            and chosen
            and chosen.full
            and chosen.layout == "torch"
            and not (chosen.declared or loads.optimizer)
        ):
            self.job.say(f"the script read {shown(loads.read)}, but was not seen to load the optimizer's state from it")

    def _warn_if_nothing_saved(self) -> None:
        if self._folder:
            self._catalog.look_in(self._folder, self._memory["since"])
        best = next(iter(self._catalog.ranked()), None)
        if best is not None and self._find_handover(best):
            return
        saved = f"only weights that it has no option to resume from ({shown(best.path)})" if best else "no checkpoint"
        summary = (
            f"The job has trained for {duration(self._trained_for)} and saved {saved}. A restart would begin at step 0."
        )
        advice = "Save the model, the optimizer and the step now and then. If it does, pass --checkpoint-dir."
        self.job.emit("no_checkpoint", summary=summary, advice=advice)

    # Once it has ended.

    @property
    def _planned(self) -> str | None:
        return self._choice.checkpoint.path if self._choice.checkpoint else None

    def _left_without_resuming(self) -> bool:
        attempt = self.job.attempt
        expected = attempt.plan.checkpoint and self.job.settings.verify_resume and 0 in attempt.ranks
        trained = any(rank.steps or rank.pulse.get("progress", {}).get("beats") for rank in attempt.ranks.values())
        return bool(expected and self._handover and not trained and self._loads.read is None)

    def _not_resumed(self, what: str, read: bool = False) -> Verdict:
        return verification.not_resumed(shown(self._planned or ""), self._handover or Handover("itself"), what, read)

    def refine(self, verdict: Verdict) -> Verdict:
        loads = self._loads
        failed_to_load = loads.ignored or (verdict.cause == "user_exception" and not self.job.attempt.steps)
        if failed_to_load and loads.damaged():
            path, error = next(iter(loads.damaged().items()))
            chosen = self._choice.checkpoint
            if not loads.ignored or (chosen and is_inside(path, chosen.folder or chosen.series_folder)):
                return verification.as_corrupt(verdict, shown(path), error)
        if loads.ignored:
            return self._not_resumed(loads.ignored["what"], loads.ignored["read"])
        refused = loads.refused_by_torch()
        if refused and self._choice.checkpoint and not self.job.attempt.steps:
            return verification.as_refused(verdict, shown(refused))
        return verdict

    def prepare(self, verdict: Verdict, plan: Plan) -> None:
        try:
            with self._tracker.caught_up() as catalog:
                self._take_stock(verdict, plan)
                self._fill_in(plan, catalog.choose())
                self._stop_if_all_is_lost(verdict, plan)
        except Exception as error:  # raising would turn this feature off, and the job would restart at step 0
            self._give_up(plan, "chosen", error)

    def carry_out(self, plan: Plan) -> None:
        choice, exact = self._choice, bool(self._handover and self._handover.exact)
        chosen = choice.checkpoint
        try:
            with self._tracker.caught_up() as catalog:
                self._report_skipped(choice)
                self._tracker.note_unreported_copies()
                plan.notes += repair.put_back(catalog, chosen)
                plan.notes += repair.clear_away(
                    catalog, choice, not exact or bool(self._loads.damaged()), self._memory["since"]
                )
                linked = False
                if chosen is None or not chosen.full or chosen.inherited:
                    notes, linked = repair.preserve(catalog, chosen, self._memory["since"])
                    plan.notes += notes
        except Exception as error:
            self._give_up(plan, "made ready", error)
            return
        self._memory["script"]["linked"] = linked or self._memory["script"].get("linked", False)
        plan.probe.setdefault("resume", {}).update(keep_in=self._keep_in, linked=self._memory["script"]["linked"])
        if chosen is not None and plan.advanced:
            self._memory["furthest"] = {
                name: getattr(chosen, name) for name in ("time", "step", "steps", "position", "family")
            }
        self._memory["base_step"] = (chosen.step or 0) if chosen and chosen.grade != Grade.WEIGHTS else 0
        self._carried_out = True

    def finished(self) -> None:
        """Whatever ended the job, the user finds the last good checkpoint under its own name."""
        if self._verdict is None and self.job.attempt.fault_at is None and self.job.stop_signal is None:
            self._tracker.close(discard_copies=True)
            return
        restored = self._carried_out
        try:
            with self._tracker.caught_up() as catalog:
                if not restored:
                    choice = catalog.choose()
                    self._report_skipped(choice)
                    for note in repair.put_back(catalog, choice.checkpoint):
                        self.job.say(note)
            restored = True
        except OSError as error:
            self.job.say(f"the checkpoint before the last save could not be put back from {self._keep_in}: {error}")
        self._tracker.close(discard_copies=restored)

    def _give_up(self, plan: Plan, what: str, error: Exception) -> None:
        import traceback

        if not isinstance(error, OSError):
            self.job.emit("feature_error", feature="Resume", traceback=traceback.format_exc())
        plan.stop(f"the checkpoint could not be {what}: {error}")

    def _take_stock(self, verdict: Verdict, plan: Plan) -> None:
        """Bring the catalog up to date with how the attempt ended."""
        if self._verdict is verdict:
            return
        self._verdict = verdict
        catalog, attempt = self._catalog, self.job.attempt
        if not self._looked_at_start and attempt.plan.checkpoint is None and self._loads.loaded:
            catalog.add_inherited(self._loads.loaded, self._loads.optimizer, self._memory["since"])
        seen_here = any(entry.full and entry.burst and not entry.problem for entry in catalog.checkpoints)
        if self._requeued:  # the node that knew more may be gone
            catalog.look_for_successors(self._memory["since"])
            self._requeued = False
        if self._folder and not (seen_here and catalog.has_any_within()):
            catalog.look_in(self._folder, self._memory["since"])
        if attempt.fault_at is not None and not aftermath.is_orderly(verdict, plan):
            aftermath.mark_suspects(catalog, self._tracker.ledger, attempt.fault_at, wall_time(attempt.fault_at))
        self._learn_from_failed_load(verdict, plan)

    def _learn_from_failed_load(self, verdict: Verdict, plan: Plan) -> None:
        given = None if self.job.attempt.steps else self._choice.checkpoint
        script, corrupt = self._memory["script"], verdict.cause == "checkpoint_corrupt"
        if corrupt and aftermath.blame_corrupt(self._catalog, verdict, self._loads, given) and self._corrupt_before:
            plan.tuned.append("passing over another unloadable checkpoint")  # or it would count as a repeat
        elif given and verdict.cause == "user_exception":
            plan.tuned += filter(None, [aftermath.learn_from_failed_start(self._catalog, self._loads, given, script)])
        self._corrupt_before = corrupt

    def _stop_if_all_is_lost(self, verdict: Verdict, plan: Plan) -> None:
        if self._choice.checkpoint is not None:
            return
        if verdict.cause == "checkpoint_corrupt" and self._choice.skipped:
            plan.stop("there is no earlier checkpoint to fall back to")
        elif any(entry.closed and entry.full and not entry.suspect for entry in self._choice.skipped):
            plan.stop("none of the job's checkpoints can be used any more, and it would begin again at step 0")

    def _find_handover(self, checkpoint: Checkpoint) -> Handover | None:
        known = self._memory["script"]
        takes_anything = not checkpoint.full and self._script.names_our_variable()
        return find_handover(checkpoint, self.job.settings.resume_arg, {**known, "reads_variable": takes_anything})

    def _fill_in(self, plan: Plan, choice: Choice) -> None:
        settings, chosen = self.job.settings, choice.checkpoint
        handover = self._find_handover(chosen) if chosen else None
        plan.notes[:] = [note for note in plan.notes if note not in self._notes]
        plan.checkpoint, plan.arguments, plan.advanced, plan.probe["resume"] = None, None, False, {}
        self._notes = []
        if chosen is None or handover is None:
            if chosen is not None:
                self._notes = [
                    f"{shown(chosen.path)} holds only weights, and the script has no option that takes them."
                ]
            self._choice, self._handover = Choice(None, choice.skipped), None
        else:
            self._choice, self._handover = choice, handover
            others = [] if handover.exact else self._catalog.ranked()[:4]
            plan.checkpoint, plan.arguments = chosen.path, handover.edit
            if handover.edit and self._script.of_several:
                plan.arguments = {**handover.edit, "script": self._script.of_several}
            plan.advanced = is_further(chosen, self._memory["furthest"], bool(self.job.attempt.steps))
            plan.probe["resume"] = {
                **probe_plan(chosen, [entry for entry in others if entry.path != chosen.path], handover),
                "verify": settings.verify_resume,
                "script": self._script.of_several,
            }
            if not chosen.full:
                self._notes = [f"{shown(chosen.path)} {what_resets(chosen)}."]
        plan.notes += self._notes

    def _report_skipped(self, choice: Choice) -> None:
        for entry in choice.skipped[:_MOST_REPORTED]:
            if entry.problem != GONE or entry.closed:
                summary = f"Passed over {shown(entry.path)}, which {entry.problem}."
                self.job.warn(Finding("checkpoint_skipped", [], summary), f"{entry.path} {entry.time}")

    # For the agreement between nodes. Call these between attempts, after `prepare` if there was one.

    def look_around(self) -> None:
        """Search the folders that this node knows of itself, for checkpoints that other nodes' ranks saved."""
        with self._tracker.caught_up() as catalog:
            catalog.look_for_successors(self._memory["since"])
            for folder, depth in ({self._folder: 3} if self._folder else self._script.folders()).items():
                catalog.look_in(folder, self._memory["since"], depth)

    def restore_best(self) -> None:
        """Put back this node's best checkpoint if a save had replaced it, so that the other nodes can find it."""
        with self._tracker.caught_up() as catalog:
            for note in repair.put_back(catalog, catalog.choose().checkpoint):
                self.job.say(note)

    def candidates(self) -> list[Json]:
        with self._tracker.caught_up() as catalog:
            return [_describe(entry) for entry in catalog.usable(_MOST_CANDIDATES)]

    def adopt(self, plan: Plan, path: str | None, step: int | None = None) -> bool:
        """Redo the plan for the agreed checkpoint. False, with the plan as it was, if this node has not found it."""
        with self._tracker.caught_up() as catalog:
            own = catalog.choose().checkpoint
            known = [entry for entry in (own, *catalog.ranked()) if entry is not None and entry.path == path]
            chosen = next((entry for entry in known if entry.step == step), known[0] if known else None)
            if path is not None and chosen is None:
                return False
            self._fill_in(plan, catalog.choice_of(chosen))
            if own is not None and own is not chosen and own.burst and (chosen is None or own.time > chosen.time):
                summary = f"Passed over {shown(own.path)}, which not every node can use."
                self.job.warn(Finding("checkpoint_skipped", [], summary), f"{own.path} {own.time}")
                if chosen is not None and own.family == chosen.family:
                    own.problem = "not every node can use"
                    self._choice = catalog.choice_of(chosen)
            return True


def _describe(checkpoint: Checkpoint) -> Json:
    fields = ("path", "step", "size", "full", "export", "time")
    return {**{name: getattr(checkpoint, name) for name in fields}, "seen": checkpoint.burst is not None}
