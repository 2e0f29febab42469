"""The thread that carries a member's and the chair's messages through the store, whatever the attempt loop does."""

from __future__ import annotations

import contextlib
import os
import selectors
import socket
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Callable

from rankwatch.cluster import store
from rankwatch.cluster.addresses import is_this_host
from rankwatch.cluster.chair import Chair, beat_interval, meeting_place
from rankwatch.cluster.member import Member
from rankwatch.cluster.membership import Membership
from rankwatch.cluster.messages import LONGEST_TEXT, Seal
from rankwatch.launch.command import job_python

_LONGEST_STEP = 3.0  # a longer gap means that this process was suspended, which says nothing about the others
_LONGEST_RETRY_PAUSE = 300.0
_MISMATCH = (
    "messages at {} fail their check: the nodes' secrets or job options differ, or another job uses this store_port"
)


class Link:
    def __init__(
        self,
        membership: Membership,
        member: Member,
        secret: bytes,
        env: Mapping[str, str],
        node_timeout: float,
        on_news: Callable[[], None],
        is_wanted: Callable[[], bool] = lambda: True,
    ) -> None:
        self.membership, self.member = membership, member
        self.chair: Chair | None = None
        self.problems: dict[str, None] = {}  # for the user, each once
        self.clock = 0.0
        self.usable_since: float | None = None  # when the store first worked
        self._seal = Seal(secret, membership.job)
        self._env, self._node_timeout = env, node_timeout
        self._on_news, self._is_wanted = on_news, is_wanted
        self._lock = threading.RLock()
        self._helper: store.StoreProcess | None = None
        self._ready = self._hurried = self._closing = self._knocked = self._farewell_delivered = False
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
                self._wait()
                now = time.monotonic()
                self.clock, looked_at = self.clock + min(now - looked_at, _LONGEST_STEP), now
        except Exception as error:
            self._complain(f"the exchange with other nodes failed: {error!r}")
        finally:
            if self._helper is not None:
                self._helper.close()
            self._woken.close()
            self._waker.close()

    def _take_place(self) -> None:
        """Where the rendezvous hands out node ranks, the first to bind the port on the endpoint's host is the chair."""
        membership = self.membership
        listener = None
        if membership.index is None and is_this_host(membership.address):
            with contextlib.suppress(OSError):
                listener = store.listen(membership.address, membership.port)
        if listener is not None or membership.index == 0:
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
            self._helper = store.StoreProcess(job_python(), self._env, address, port, listener, self._lightly)
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
            self._complain(f"cannot open the supervisors' store on port {port} (store_port): {reason}")
            self._put_off()

    def _put_off(self) -> None:
        self._retry_at = self.clock + min(2.0 ** min(self._failures, 10) - 1, _LONGEST_RETRY_PAUSE)
        self._failures += 1

    def _wait(self) -> None:
        helper = self._helper
        with selectors.PollSelector() as selector:
            selector.register(self._woken, selectors.EVENT_READ)
            if helper is not None:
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
                self._send("post", topic, self._seal.close(topic, message))
                self._on_post(topic, message)
            for complaint in chair.complaints:
                self._complain(complaint)
        elif self._ready:
            for letter in member.letters(now):
                self._send("letter", self._seal.close("letter", letter))
                if letter.get("farewell"):
                    self._send("mark")
        hurried = bool(member.state["ending"] or member.waits)
        if self._ready and hurried != self._hurried:
            self._hurried = hurried
            self._send("hurry", str(int(hurried)))

    def _send(self, *words: str) -> None:
        if self._helper is not None and self._ready and len(words[-1]) <= LONGEST_TEXT:
            self._helper.send(*words)

    def _on_line(self, verb: str, text: str) -> None:
        if verb == "ready":
            self._ready, self._hurried, self._connected_at = True, False, self.clock
            self.usable_since = self.usable_since or self.clock
            self.member.repeat()
            for topic, post in self.chair.start_afresh(self.clock) if self.chair else ():
                self._send("post", topic, self._seal.close(topic, post))
        elif verb == "marked":
            self._farewell_delivered = True
        elif verb == "error" and not (self._ready or self._lightly or (self.member.admitted and self.chair is None)):
            self._complain(f"the helper for the supervisors' store failed: {text}")
        elif verb in ("letter", "topic"):
            topic, text = ("letter", text) if verb == "letter" else text.partition(" ")[::2]
            message = self._seal.open(topic, text)
            if message is None:
                self._on_mismatch()
                return
            self._failures = 0
            if self.chair is None:
                self._on_post(topic, message)
            elif topic == "letter":
                self.chair.receive(message, self.clock)

    def _on_post(self, topic: str, message: dict[str, object]) -> None:
        if self.member.receive(topic, message, self.clock) and topic != "pulse":
            self._on_news()

    def _on_mismatch(self) -> None:
        self._complain(_MISMATCH.format(meeting_place(self.membership)))
        self._connected_at = self.clock
        if self.chair is None and not self._knocked:  # so that the other side can say so too
            self._knocked = True
            self._send("letter", self._seal.close("letter", {}))

    def _complain(self, problem: str) -> None:
        if problem not in self.problems:
            self.problems = {**self.problems, problem: None}
            self._on_news()
