"""The thread that carries a member's and the chair's messages through the store, whatever the attempt loop does."""

from __future__ import annotations

import contextlib
import math
import os
import selectors
import socket
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Callable

from rankwatch.cluster import store
from rankwatch.cluster.addresses import is_this_host
from rankwatch.cluster.chair import Chair, beat_interval, meeting_place
from rankwatch.cluster.heartbeats import Heartbeats
from rankwatch.cluster.keys import KNOCK, KeyGiver, KeySeeker
from rankwatch.cluster.member import Member
from rankwatch.cluster.membership import Membership
from rankwatch.cluster.messages import LONGEST_TEXT, Seal
from rankwatch.launch.command import job_python
from rankwatch.model import Json

_LONGEST_STEP = 3.0  # a longer gap means that this process was suspended, which says nothing about the others
_LONGEST_RETRY_PAUSE = 300.0
_KNOCK_INTERVAL = 1.0
_PAIRING_TIME = 20.0  # from when the ranks have met; every node is there by then
_MISMATCH = (
    "messages at {} fail their check: the nodes' secrets or job options differ, or someone else uses this store_port"
)


class Link:
    """With an empty `secret` it makes or seeks a key, for which `key_folders` may be shared with the other nodes."""

    def __init__(
        self,
        membership: Membership,
        member: Member,
        secret: bytes,
        env: Mapping[str, str],
        node_timeout: float,
        on_news: Callable[[], None],
        is_wanted: Callable[[], bool] = lambda: True,
        key_folders: Callable[[], Sequence[Path]] = tuple,
    ) -> None:
        self.membership, self.member = membership, member
        self.chair: Chair | None = None
        self.problems: dict[str, None] = {}  # for the user, each once
        self.clock = 0.0
        self.usable_since: float | None = None  # when the store first worked
        self.rendezvous = (membership.address, membership.rendezvous_port) if membership.rendezvous_port else None
        self.lacks_key = False  # this guest does, or one that has knocked
        self.has_mismatch = False
        self.chair_is_dead = False  # its heartbeats have stopped
        self._seal = Seal(secret, membership.job) if secret else None
        self._key_folders = key_folders
        self._giver: KeyGiver | None = None
        self._seeker: KeySeeker | None = None
        self._unopened: dict[str, str] = {}  # posts that came before their key
        self._heartbeats: Heartbeats | None = None
        self._met_at, self._knocked_at = math.inf, -math.inf
        self._env, self._node_timeout = env, node_timeout
        self._on_news, self._is_wanted = on_news, is_wanted
        self._lock = threading.RLock()
        self._helper: store.StoreProcess | None = None
        self._ready = self._hurried = self._closing = self._farewell_delivered = False
        self._connected_at = self._retry_at = 0.0
        self._failures = 0
        self._lightly = True
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._thread = threading.Thread(target=self._run, name="team", daemon=True)

    def start(self) -> None:
        self._thread.start()

    @contextlib.contextmanager
    def changing(self) -> Iterator[Member]:
        """For other threads to change the member, or the chair."""
        with self._lock:
            yield self.member
        with contextlib.suppress(OSError):
            self._waker.send(b".")

    @property
    def absent(self) -> str:
        """Who has not joined, as far as it is for this member to say."""
        with self._lock:
            if self.chair is not None and self.chair.seats:
                return self.chair.absent
            return "" if self.member.admitted else f"the first {self.membership.member_word}"

    @property
    def chair_is_silent(self) -> bool:
        silence = self.clock - self.member.heard_at
        return not self._thread.is_alive() or (self.member.admitted and silence > self._node_timeout)

    @property
    def is_needed(self) -> bool:
        """After a farewell: whether anyone has yet to hear it."""
        with self._lock:
            if not self._ready or self.chair_is_silent:
                return False
            if self.chair is not None:
                return self.chair.has_guests(self.clock)
            return self.member.admitted and not self._farewell_delivered

    def close(self) -> None:
        with self.changing():
            self._closing = True
        self._thread.join(2.0)

    def _run(self) -> None:
        try:
            self._take_place()
            looked_at = time.monotonic()
            while not self._closing and self._is_wanted():
                self._keep_helper()
                with self._lock:
                    self._exchange()
                # Not under the lock: a disk or a name server may hang.
                self._mind_the_key()
                self._exchange_heartbeats()
                self._wait()
                now = time.monotonic()
                self.clock, looked_at = self.clock + min(now - looked_at, _LONGEST_STEP), now
        except Exception as error:
            self._complain(f"the exchange with other nodes failed: {error!r}")
        finally:
            for part in (self._helper, self._heartbeats, self._giver, self._seeker):
                if part is not None:
                    part.close()
            self._woken.close()
            self._waker.close()

    def _take_place(self) -> None:
        """Where the rendezvous hands out node ranks, the first to bind the port on the endpoint's host is the chair."""
        membership = self.membership
        listener = None
        if membership.index is None and is_this_host(membership.address):
            with contextlib.suppress(OSError):
                listener = store.listen(membership.address, membership.port)
        is_chair = listener is not None or membership.index == 0
        if self._seal is None and is_chair:
            self._giver = KeyGiver(self._key_folders(), self._start_pairing_helper)
            self._seal = Seal(self._giver.key, membership.job)
        elif self._seal is None:
            self._seeker = KeySeeker(self._key_folders(), self._start_pairing_helper)
        if is_chair:
            chair = Chair(membership, self._node_timeout, session := os.urandom(8).hex(), self.member.id)
            with self._lock:
                self.chair = chair
                self.member.receive("pulse", {"session": session, "number": 0}, self.clock)
            self._start_helper(listener)

    def _keep_helper(self) -> None:
        if self._helper is not None:
            # A host that has lost power does not close its connections.
            silence = self.clock - max(self.member.heard_at, self._connected_at)
            if self._helper.ended or (self._ready and self.chair is None and silence > self._node_timeout):
                self._helper.close()
                self._lightly &= self._ready
                self._helper, self._ready = None, False
                self._put_off()
        if self._helper is None and self.clock >= self._retry_at:
            self._start_helper(None)

    def _start_helper(self, listener: socket.socket | None) -> None:
        address, port = self.membership.address, self.membership.port
        try:
            if self.chair is not None and listener is None:
                listener = store.listen(address, port)
            is_host = self.chair is not None
            self._helper = store.StoreProcess(job_python(), self._env, address, port, listener, self._lightly, is_host)
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
            self._complain(f"cannot open the supervisors' store on port {port} (store_port): {reason}")
            self._put_off()

    def _start_pairing_helper(self, key_id: str) -> store.StoreProcess | None:
        if self.rendezvous is not None and self._ready:
            is_host, prefix = self.chair is not None, f"rankwatch/{key_id}/"
            with contextlib.suppress(OSError):
                return store.StoreProcess(
                    job_python(), self._env, *self.rendezvous, None, self._lightly, is_host, prefix
                )
        return None

    def _mind_the_key(self) -> None:
        giver, seeker, now = self._giver, self._seeker, self.clock
        if self.member.state["met"]:
            self._met_at = min(self._met_at, now)
        is_starting = now < self._met_at + _PAIRING_TIME
        if giver is not None and self.chair is not None:
            has_room = len(self.chair.seats) < self.membership.most
            giver.step(has_room and (is_starting or self.membership.elastic), now)
            if not has_room and not self.membership.elastic:
                giver.close()
        elif seeker is not None and self.member.admitted:
            seeker.close()
            self._seeker, self._unopened, self.lacks_key = None, {}, False
        elif seeker is not None:
            key = seeker.step(is_starting, now)
            self.lacks_key = bool(seeker.wanted)
            if key is not None:
                with self.changing():
                    self._seal = Seal(key, self.membership.job)
                    for topic, text in self._unopened.items():
                        self._on_message(topic, text)
                    self._unopened = {}
            elif seeker.wanted and now - self._knocked_at >= _KNOCK_INTERVAL:
                self._knocked_at = now
                self._send("letter", KNOCK)

    def _exchange_heartbeats(self) -> None:
        if self._heartbeats is None and self._seal is not None and self.member.admitted:
            self._heartbeats = Heartbeats(self._seal.cipher, self.member.session, self.member.id, self._node_timeout)
            connect = self._heartbeats.call if self.chair is None else self._heartbeats.listen
            connect(self.membership.address, self.membership.port)
        if self._heartbeats is not None:
            self._heartbeats.exchange(self.clock)
            dead = self._heartbeats.dead(self.clock)
            if self.chair is not None:
                self.chair.dead = dead
            else:
                self.chair_is_dead = bool(dead)

    def _put_off(self) -> None:
        self._retry_at = self.clock + min(2.0 ** min(self._failures, 10) - 1, _LONGEST_RETRY_PAUSE)
        self._failures += 1

    def _wait(self) -> None:
        keys = self._giver or self._seeker
        with selectors.PollSelector() as selector:
            selector.register(self._woken, selectors.EVENT_READ)
            for helper in filter(None, (self._helper, keys.pairing.helper if keys else None)):
                selector.register(helper, selectors.EVENT_READ | (selectors.EVENT_WRITE if helper.unsent else 0))
            calm = self.member.admitted and not self.absent and not self._hurried
            ready = selector.select(min(beat_interval(self._node_timeout), 1.0 if calm else 0.25))
        if any(key.fileobj is self._woken for key, _ in ready):
            self._woken.recv(4096)

    def _exchange(self) -> None:
        helper, member, chair, now = self._helper, self.member, self.chair, self.clock
        if helper is not None:
            if helper.unsent:
                helper.flush()
            for line in helper.receive():
                self._on_line(*line.partition(" ")[::2])
        if chair is not None:
            for letter in member.letters(now):
                chair.receive(letter, now)
            for topic, message in chair.posts(now):
                self._send_sealed(topic, message)
                self._on_post(topic, message)
            for complaint in chair.complaints:
                self._complain(complaint)
        elif self._ready:
            for letter in member.letters(now):
                self._send_sealed("letter", letter)
                if letter.get("farewell"):
                    self._send("mark")
        hurried = bool(member.state["ending"] or member.waits)
        if self._ready and hurried != self._hurried:
            self._hurried = hurried
            self._send("hurry", str(int(hurried)))

    def _send_sealed(self, topic: str, message: Json) -> None:
        assert self._seal is not None  # without one, a member knows no session and has nothing to say
        if topic == "pulse" and self._giver is not None and (self.absent or self.membership.elastic):
            self._announce_key()  # again, in case it has been overwritten
        self._send(*(["letter"] if topic == "letter" else ["post", topic]), self._seal.close(topic, message))

    def _announce_key(self) -> None:
        self._send("post", "key", self._giver.id if self._giver is not None else "secret")

    def _send(self, *words: str) -> None:
        if self._helper is not None and self._ready and len(words[-1]) <= LONGEST_TEXT:
            self._helper.send(*words)

    def _on_line(self, verb: str, text: str) -> None:
        if verb == "ready":
            self._ready, self._hurried, self._connected_at = True, False, self.clock
            self.usable_since = self.usable_since or self.clock
            self.member.repeat()
            if self.chair is not None:
                self._announce_key()
                for topic, post in self.chair.start_afresh(self.clock):
                    self._send_sealed(topic, post)
        elif verb == "marked":
            self._farewell_delivered = True
        elif verb == "error" and not (self._ready or self._lightly or (self.member.admitted and self.chair is None)):
            self._complain(f"the helper for the supervisors' store failed: {text}")
        elif verb in ("letter", "topic"):
            topic, text = ("letter", text) if verb == "letter" else text.partition(" ")[::2]
            if topic == "key":
                self._on_announcement(text)
            elif text == KNOCK and self._giver is not None:
                self._giver.knocked_at, self.lacks_key = self.clock, True
            else:
                self._on_message(topic, text)

    def _on_announcement(self, key_id: str) -> None:
        if self._seeker is not None:
            if key_id != self._seeker.wanted:
                self._unopened = {}  # an earlier chair's
            if not self._seeker.hear_of(key_id):
                self._on_mismatch()

    def _on_message(self, topic: str, text: str) -> None:
        message = self._seal.open(topic, text) if self._seal is not None else None
        if message is None and self._seeker is not None and (self._seeker.wanted or self._seal is None):
            self._unopened[topic], self._connected_at = text, self.clock
        elif message is None:
            self._on_mismatch()
        elif self.chair is None:
            self._failures = 0
            self._on_post(topic, message)
        elif topic == "letter":
            self._failures = 0
            self.lacks_key &= message["member"] in self.chair.seats  # any other without one will knock again
            self.chair.receive(message, self.clock)

    def _on_post(self, topic: str, message: dict[str, object]) -> None:
        if self.member.receive(topic, message, self.clock) and topic != "pulse":
            self._on_news()

    def _on_mismatch(self) -> None:
        if self.chair is None and not self.has_mismatch:  # so that the other side can say so too
            self._send("letter", "mismatch")
        self.has_mismatch, self._connected_at = True, self.clock
        self._complain(_MISMATCH.format(meeting_place(self.membership)))

    def _complain(self, problem: str) -> None:
        if problem not in self.problems:
            self.problems = {**self.problems, problem: None}
            self._on_news()
