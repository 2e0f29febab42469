"""The part of the first member that collects everyone's letters and posts the results. No I/O; time is passed in.

A *round* is one attempt of the whole job; round 0 is the agreement before the first attempt of a requeued job.
A round ends in *steps*: every member answers, and the chair posts one result.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from rankwatch.cluster import digests
from rankwatch.cluster.agreement import Answer, Gaps, Gone, bare_report, combine
from rankwatch.cluster.membership import Membership
from rankwatch.cluster.messages import VITAL_LETTERS, VITAL_POSTS, pack_views, unpack_views
from rankwatch.model import Finding, Json
from rankwatch.text import number_ranges

_VIEWS_LAST = 5.0
_CLOSER_LOOK = 10.0  # for so long, after digests that differ, all views are exchanged as in a stall
_ROSTER_PAUSE = 0.25  # members that join together share one roster


def views_interval(members: int) -> float:
    """Every member gets every view, so a large job exchanges them less often."""
    return min(max(members / 32, 0.5), 3.0)


def beat_interval(node_timeout: float) -> float:
    return min(node_timeout / 8, 5.0)


def farewell_as_answer(host: str, farewell: Json, ranks: list[int], now: float) -> Answer:
    return Answer(host, bare_report(farewell["verdict"]), ranks, now)


@dataclass
class Seat:
    state: Json
    first_round: int
    heard: float  # with nothing missed
    number: int = 0
    latest: dict[str, int] = field(default_factory=dict)
    excused: bool = False  # for its silence, once, because the store was replaced
    answer: Json = field(default_factory=dict)
    answered: float = 0.0
    views: list[Json] = field(default_factory=list)
    viewed: float = 0.0
    digests: list[Json] = field(default_factory=list)


class Chair:
    def __init__(self, membership: Membership, node_timeout: float, session: str, own_id: str) -> None:
        self._membership, self._node_timeout = membership, node_timeout
        self._session, self._own_id = session, own_id
        self.seats: dict[str, Seat] = {}
        self.awaits_absent = True
        self.dead: set[str] = set()  # members whose heartbeats have stopped too
        self.complaints: dict[str, None] = {}
        self.news: list[tuple[str, Json]] = []  # other members' findings, with their hosts
        self._posted: dict[str, Json] = {}
        self._posted_at: dict[str, float] = {}
        self._number = 0
        self._latest: dict[str, int] = {}
        self._missed_letter = self._guest_missed_post = False
        self._regroup_in = -1  # the round that must end because a member lacks what the others agreed on
        self._grew_in = -1
        self._dropped: set[str] = set()  # the job has gone on without them
        self._looks_until = 0.0
        self.straggler: Finding | None = None

    @property
    def _own(self) -> Seat:
        return self.seats[self._own_id]

    @property
    def absent(self) -> str:
        word, missing = self._membership.member_word, self._membership.fewest - len(self.seats)
        if missing <= 0:
            return ""
        if self._membership.index is None:
            return f"{missing} of the {self._membership.fewest} {word}s"
        present = {seat.state["index"] for seat in self.seats.values()}
        numbers = (index for index in range(min(self._membership.fewest, 100_000)) if index not in present)
        return f"{word}{'s' * (missing > 1)} {number_ranges(numbers)}"

    def has_guests(self, now: float) -> bool:
        return any(seat is not self._own and self._is_here(seat, now) for seat in self.seats.values())

    def receive(self, letter: Json, now: float) -> None:
        if letter["session"] != self._session:
            return
        seat = self.seats.get(letter["member"]) or self._admit(letter, now)
        if seat is None or letter["number"] <= seat.number:
            return
        seat.number = letter["number"]
        if letter["kind"] in VITAL_LETTERS:
            seat.latest[letter["kind"]] = seat.number
        # Or whoever deletes one answer from the store could keep everyone waiting for it for ever.
        if letter["latest"] == sum(seat.latest.values()):
            seat.heard, seat.excused = now, False
        else:
            self._missed_letter = True
        self._guest_missed_post |= bool(letter.get("repeat"))
        if letter["kind"] == "state":
            seat.state = letter
        elif letter["kind"] == "answer" and (letter["round"], letter["step"]) != _question(seat.answer):
            seat.answer, seat.answered = letter, now
        elif letter["kind"] == "views" and letter["round"] == self._own.state["round"]:
            seat.views, seat.viewed = unpack_views(letter), now
        elif letter["kind"] == "news":
            self.news.append((seat.state["host"], letter))
        elif letter["kind"] == "digest":
            seat.digests = [old for old in seat.digests[1 - digests.KEPT :] if old["round"] == letter["round"]]
            seat.digests.append(letter)
            if seat is self._own:
                self._compare_digests(letter["round"], now)

    def _compare_digests(self, number: int, now: float) -> None:
        seats = [seat for seat in self.seats.values() if seat.digests and seat.digests[-1]["round"] == number]
        if digests.histories_differ([digest for seat in seats for digest in seat.digests[-1:]]):
            self._looks_until = now + _CLOSER_LOOK
        self.straggler = digests.slow_node([(s.state["host"], s.state["ranks"], s.digests) for s in seats])

    def _admit(self, letter: Json, now: float) -> Seat | None:
        if letter["kind"] != "state" or letter["farewell"] or letter["member"] in self._dropped:
            return None
        first_round = letter["round"]
        if self.seats:
            current = self._own.state["round"]
            is_over = current > 0 and self._posted.get("result", {}).get("round") == current
            if is_over or self._own.state["farewell"] or not self._has_room(letter):
                return None
            if letter["round"] != current:
                self._regroup_in = first_round = max(current, 1)
            if self._membership.elastic and any(seat.state["met"] for seat in self.seats.values()):
                self._grew_in = current
        self.seats[letter["member"]] = Seat(letter, first_round, now)
        return self.seats[letter["member"]]

    def _has_room(self, letter: Json) -> bool:
        index, membership = letter["index"], self._membership
        if index is None:
            return membership.elastic or len(self.seats) < membership.most
        holder = next((seat for seat in self.seats.values() if seat.state["index"] == index), None)
        if holder is not None and holder.state["farewell"] is None and len(self.complaints) < 8:
            self.complaints[f"{self._name(holder)} has joined, and {letter['host']} claims to be the same one"] = None
        return holder is None and 0 <= index < membership.most

    def start_afresh(self, now: float) -> list[tuple[str, Json]]:
        """For a new store, which has nothing in it and through which nobody could have been heard."""
        for seat in self.seats.values():
            seat.heard, seat.excused = seat.heard if seat.excused else now, True
        return [self._post(topic, content, now) for topic, content in list(self._posted.items())]

    def posts(self, now: float) -> list[tuple[str, Json]]:
        """What to post now, by topic."""
        members = {member: [seat.state["index"], seat.first_round] for member, seat in self.seats.items()}
        own = self._own.state
        wanted: dict[str, Json] = {"roster": {"host": own["host"], "ranks": own["ranks"], "members": members}}
        if not self._is_due("roster", _ROSTER_PAUSE, now):
            del wanted["roster"]
        if (result := self._settle(now)) is not None:
            wanted["result"] = result
        wanted["status"] = self._status(now)
        changed = {topic: content for topic, content in wanted.items() if content != self._posted.get(topic)}
        if wanted["status"]["stalled"] and self._is_due("views", views_interval(len(self.seats)), now):
            views = [view for seat in self.seats.values() if now - seat.viewed < _VIEWS_LAST for view in seat.views]
            changed["views"] = {"round": self._own.state["round"], **pack_views(views)}
        pulse_is_due = self._is_due("pulse", beat_interval(self._node_timeout), now)
        if pulse_is_due and self._guest_missed_post:
            changed = {**{topic: self._posted[topic] for topic in self._latest}, **changed}
        posts = [self._post(topic, content, now) for topic, content in changed.items()]
        if pulse_is_due:
            latest = [self._latest.get(topic, 0) for topic in VITAL_POSTS]
            pulse = {"latest": latest, **({"repeat": True} if self._missed_letter else {})}
            posts.append(self._post("pulse", pulse, now))
            self._missed_letter = self._guest_missed_post = False
        return posts

    def _is_due(self, topic: str, interval: float, now: float) -> bool:
        return topic not in self._posted_at or now - self._posted_at[topic] >= interval

    def _post(self, topic: str, content: Json, now: float) -> tuple[str, Json]:
        self._number += 1
        self._posted[topic], self._posted_at[topic] = content, now
        if topic in VITAL_POSTS:
            self._latest[topic] = self._number
        return topic, {**content, "session": self._session, "number": self._number}

    def _status(self, now: float) -> Json:
        here = {member: seat.state for member, seat in self.seats.items() if self._is_here(seat, now)}
        endings = [self._regroup_in, *(state["round"] for state in here.values() if state["ending"])]
        if any(has_walked_out(seat.state["farewell"]) for seat in self.seats.values()):
            endings.append(self._own.state["round"])
        lost = [member for member, seat in self.seats.items() if not seat.state["farewell"] and member not in here]
        return {
            "ending": max(endings),
            "grew": self._grew_in,
            "stalled": now < self._looks_until or any(state["stalled"] for state in here.values()),
            "saving": [member for member, state in here.items() if state["saving"]][:2],  # one may be the reader
            "lost": [self._name(self.seats[member]) for member in lost[:4]],
            "dead": not self.dead.isdisjoint(lost),
            "farewell": self._own.state["farewell"],
        }

    def _is_here(self, seat: Seat, now: float) -> bool:
        return seat.state["farewell"] is None and (seat is self._own or now - seat.heard < self._node_timeout)

    def _settle(self, now: float) -> Json | None:
        question = _question(self._own.answer)
        is_settled = question == _question(self._posted.get("result", {}))
        if is_settled or not self._own.answer or is_independent(self._own.state["farewell"]):
            return None
        number, step = question
        seats = {member: seat for member, seat in self.seats.items() if seat.first_round <= number}
        seats = {member: seat for member, seat in seats.items() if not is_independent(seat.state["farewell"])}
        missing = {member: seat for member, seat in seats.items() if _question(seat.answer) != question}
        if any(self._is_here(seat, now) for seat in missing.values()) or (self.awaits_absent and self.absent):
            return None
        present = [seat for member, seat in seats.items() if member not in missing]
        present.sort(key=lambda seat: (seat is not self._own, seat.state["index"] or 0))
        answers = [Answer(s.state["host"], s.answer["value"], s.state["ranks"], s.answered) for s in present]
        can_go_on = self._membership.elastic and len(present) >= self._membership.fewest
        regrouped = number in (self._regroup_in, self._grew_in) if not missing else can_go_on
        gone = [self._gone(seat) for seat in missing.values()]
        gaps = Gaps(gone, self.absent if number else "", regrouped, self._node_timeout, meeting_place(self._membership))
        if regrouped:
            self._dropped.update(missing)
            self.seats = {member: seat for member, seat in self.seats.items() if member not in missing}
        elif step == "verdict":
            left = [seat.state for seat in missing.values() if has_walked_out(seat.state["farewell"])]
            answers += [farewell_as_answer(state["host"], state["farewell"], state["ranks"], now) for state in left]
        return {"round": number, "step": step, "value": combine(step, answers, gaps)}

    def _gone(self, seat: Seat) -> Gone:
        farewell = seat.state["farewell"]
        return Gone(self._name(seat), seat.state["host"], seat.state["ranks"], farewell["reason"] if farewell else "")

    def _name(self, seat: Seat) -> str:
        return member_name(self._membership, seat.state["index"], seat.state["host"])


def member_name(membership: Membership, index: int | None, host: str) -> str:
    return f"{membership.member_word} " + (host if index is None else f"{index} ({host})")


def meeting_place(membership: Membership) -> str:
    address = membership.address
    return f"[{address}]:{membership.port}" if ":" in address else f"{address}:{membership.port}"


def _question(message: Json) -> tuple[Any, Any]:
    return message.get("round"), message.get("step")


def is_independent(farewell: Json | None) -> bool:
    return farewell is not None and farewell["independent"]


def has_walked_out(farewell: Json | None) -> bool:
    return farewell is not None and not farewell["independent"] and farewell["verdict"]["cause"] != "none"
