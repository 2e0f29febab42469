"""From the events of one attempt to its verdict."""

from __future__ import annotations

from rankwatch.diagnose.logs import blame, collectives, facts
from rankwatch.diagnose.logs.advice import advise
from rankwatch.diagnose.logs.events import Exit, Strength, Stretch, Symptom
from rankwatch.diagnose.logs.faults import OUTSIDE, Fault, faults_in
from rankwatch.diagnose.logs.selection import Choice, choose
from rankwatch.diagnose.logs.signature import Depth
from rankwatch.diagnose.logs.supervised import SIGNATURE_NAME
from rankwatch.diagnose.logs.topology import Topology
from rankwatch.diagnose.logs.wording import summarise
from rankwatch.model import Evidence, Finding, Frame, Verdict
from rankwatch.text import name_ranks

_MOST_EVIDENCE = 6
_MOST_FINDINGS = 3


class Inquiry:
    """One attempt, seen through every file that has a part in it."""

    def __init__(self, stretches: list[Stretch]) -> None:
        self._events = [event for stretch in stretches for event in stretch.events]
        self._topology = Topology(stretches)
        self._faults = faults_in(stretches)
        self._live = [fault for fault in self._faults if not fault.outlived and fault.name != SIGNATURE_NAME]
        self._choice = choose([fault for fault in self._faults if fault.name != SIGNATURE_NAME], self._topology)

    def verdict(self) -> Verdict | None:
        own = self._own_verdict()
        stated = next((fault for fault in reversed(self._faults) if fault.name == SIGNATURE_NAME), None)
        if not (stated and stated.signature and isinstance(stated.event, Symptom)):
            return own
        verdict = own if own and own.cause == stated.cause else Verdict(stated.cause)
        verdict.ranks, verdict.confidence = stated.event.stated_ranks, "high"
        verdict.summary = stated.signature.says or stated.evidence[0].text
        verdict.evidence, verdict.notes = [*verdict.evidence, stated.evidence[0]], []
        verdict.advice = advise(verdict)
        return verdict

    def _own_verdict(self) -> Verdict | None:
        if self._choice is None:
            return None
        root, surface = self._choice
        verdict = Verdict(root.cause, self._ranks(self._choice), confidence=_confidence(root, surface))
        verdict.evidence = self._evidence(self._choice)
        verdict.frame = next(filter(None, map(_frame, (root, surface, *blame.alike(root, self._faults)))), None)
        verdict.sample = facts.sample_of(root)
        text = "\n".join(evidence.text for evidence in verdict.evidence)
        verdict.details = facts.details_of(root, surface, text, self._events)
        verdict.summary = summarise(root, verdict.ranks, verdict.sample)
        if not (root.signature and root.signature.name.startswith("custom")):
            self._look_between_ranks(verdict, root)
        self._add_launchers_view(verdict)
        verdict.evidence = _distinct(verdict.evidence)[:_MOST_EVIDENCE]
        verdict.advice = list(root.signature.advice if root.signature and root.cause == verdict.cause else ())
        verdict.advice = verdict.advice or advise(verdict)
        return verdict

    def findings(self, verdict: Verdict | None) -> list[Finding]:
        """Failures in other ranks that the first does not explain, and errors that the job survived."""
        found: dict[str, Finding] = {}
        for fault in self._faults:
            if fault.depth > Depth.FAULT or fault.cause in (*OUTSIDE, "collective_timeout", *found):
                continue
            of_the_machine = fault.cause in ("host_oom", "gpu_hardware")
            if verdict and fault.cause == verdict.cause:
                continue
            if not of_the_machine and (not fault.raised or fault.strength is Strength.HINT):
                continue
            rank = self._topology.rank_of(fault.event)
            ranks = [] if rank is None else [rank]
            if fault.outlived and fault.cause != "user_exception":
                summary = f"{summarise(fault, ranks, facts.sample_of(fault)).rstrip('.')}. The job went on."
            elif not fault.outlived and (of_the_machine or (verdict and ranks and rank not in verdict.ranks)):
                summary = summarise(fault, ranks, facts.sample_of(fault))
            else:
                continue
            found[fault.cause] = Finding(fault.cause, ranks, f"{summary} ({_place(fault.evidence[0])})")
        return list(found.values())[:_MOST_FINDINGS]

    def _ranks(self, choice: Choice) -> list[int]:
        if choice.root.cause in OUTSIDE:
            return []
        for fault in choice:
            if ranks := blame.ranks_at_fault(fault, self._faults, self._topology):
                return ranks
        if choice.root.cause == "host_oom":
            # The OOM killer's own line names no rank, but its victim's death does.
            for fault in self._live:
                if fault.cause == "killed" or fault.name == "worker_killed":
                    return blame.ranks_at_fault(fault, self._faults, self._topology)
        return []

    def _evidence(self, choice: Choice) -> list[Evidence]:
        """The decisive line, then other wordings of the same fault, then how it surfaced."""
        root, surface = choice
        wordings = {_wording(root): root}
        for fault in self._live:
            if fault.cause == root.cause != "unknown" and (fault.signature or isinstance(fault.event, Exit)):
                wordings.setdefault(_wording(fault), fault)
        others = sorted(list(wordings.values())[1:], key=lambda fault: fault.depth)
        own = _distinct(root.evidence)
        surfaced = _distinct(surface.evidence)[:2] if surface is not root else []
        return _distinct([*own[:3], *surfaced, *(fault.evidence[0] for fault in others), *own[3:]])

    def _look_between_ranks(self, verdict: Verdict, root: Fault) -> None:
        if verdict.cause == "collective_timeout":
            standoff = collectives.judge_timeout(self._live, self._topology)
            verdict.cause, verdict.ranks, verdict.summary = standoff.cause, standoff.ranks, standoff.summary
            verdict.confidence = standoff.confidence
            verdict.evidence[1:1] = standoff.evidence
            if standoff.timeout_s:
                verdict.details["timeout_s"] = standoff.timeout_s
        elif verdict.cause == "collective_mismatch":
            verdict.ranks = collectives.odd_ones_out(self._live)
        if verdict.cause in ("peer_lost", "collective_timeout"):
            gone = blame.left_early(root, self._live, self._topology)
            if gone is not None:
                verdict.cause, verdict.ranks, verdict.confidence = "rank_exited_early", gone or verdict.ranks, "medium"
                who = name_ranks(verdict.ranks, capital=True)
                verdict.summary = f"{who} ended without an error while the others were still in a collective."
                verdict.evidence += [mark.evidence for mark in self._topology.goodbyes_before(root.event)[:1]]

    def _add_launchers_view(self, verdict: Verdict) -> None:
        topology = self._topology
        verdict.hosts = topology.hosts_of(verdict.ranks) if verdict.ranks else []
        if verdict.ranks and topology.assumed_one_node and not any(f.event.origin.rank is not None for f in self._live):
            verdict.notes.append("The log gives local ranks only; they are the global ones if the job had one node.")
        first = next((entry for entry in topology.exits if entry.reporter == "torchrun"), None)
        blamed = topology.rank_of(first) if first else None
        if not first or blamed is None:
            return
        if verdict.cause == "unknown":
            verdict.notes.append(f"torchrun saw rank {blamed} fail first, with exit code {first.code}.")
        elif blamed in verdict.ranks:
            verdict.evidence.append(first.evidence)
            if first.code < 0:
                verdict.details.setdefault("signal", -first.code)
        elif verdict.cause == "collective_timeout":
            verdict.notes.append(f"torchrun blames rank {blamed}, which only waited.")
        elif verdict.ranks and len(topology.nodes) == 1:
            verdict.notes.append(f"torchrun blames rank {blamed}, which failed as a result.")


def _wording(fault: Fault) -> object:
    if isinstance(fault.event, Exit):
        return fault.event.reporter
    text = fault.evidence[0].text
    phrases = [phrase for phrase in fault.signature.phrases if phrase in text.lower()] if fault.signature else []
    return fault.name, *phrases, fault.strength, "*** JOB" in text, "srun: " in text, bool(fault.raised)


def _confidence(fault: Fault, surface: Fault) -> str:
    if fault is not surface and surface.strength is Strength.CERTAIN:
        return "high"  # two witnesses
    if fault.cause == "unknown" or fault.strength is Strength.HINT:
        return "low"
    guessed = fault.name == "save_cut_short" or fault.cause == "killed"
    return "medium" if guessed or fault.outlived or fault.strength is Strength.LIKELY or fault.depth else "high"


def _frame(fault: Fault) -> Frame | None:
    if not isinstance(fault.event, Symptom):
        return None
    chain = [fault.raised, *fault.event.chain] if fault.raised else []
    return next((raised.frame for raised in chain if raised.frame), fault.event.frame)


def _distinct(evidence: list[Evidence]) -> list[Evidence]:
    first: dict[str, Evidence] = {}
    for entry in evidence:
        first.setdefault(entry.text, entry)
    return list(first.values())


def _place(evidence: Evidence) -> str:
    return f"{evidence.source}:{evidence.line}"
