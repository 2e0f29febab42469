"""Turns the lines of one file into events."""

from __future__ import annotations

import copy
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from rankwatch.diagnose.logs import launchers, supervised, tracebacks
from rankwatch.diagnose.logs.events import Event, Exit, Hit, Kind, Mark, Origin, Raised, Strength, Symptom
from rankwatch.diagnose.logs.frames import traits_of, user_frame
from rankwatch.diagnose.logs.pieces import Piece, Splitter
from rankwatch.diagnose.logs.progress import Meter, is_progress
from rankwatch.diagnose.logs.retention import MOST_EVENTS, thin_out
from rankwatch.diagnose.logs.sieve import shape_of
from rankwatch.diagnose.logs.signature import Signature, matching
from rankwatch.diagnose.logs.tracebacks import Stream
from rankwatch.model import Evidence

_QUOTE_WIDTH = 1000
_OPENING = 300  # lines read in full: they tell the job's layout, in words too common to sift for
_UNDER_WAY = 30  # lines of progress that end the opening early
_FOLLOW = 16  # lines read after one that may be continued
_WENT_ON = 4  # lines of progress that end this early
_LONG_LINE = 400  # counts as several
_MESSAGE_LINES = 12
_LONGEST_CHAIN = 8
_FLOOD = 1000  # lines of one signature after which more tell nothing
_WITH_CONTEXT = 300  # quotes in one burst that keep the lines around them
_MOST_STREAMS = 512
_ABANDONED = 12  # pieces without a frame after which a new traceback replaces an unfinished one
_PATIENCE = 400  # pieces from other writers after which an unfinished traceback is given up

_LOG_RECORD = re.compile(r"\s*(?:\[[EWIF][\d ]|[EWI]\d{4} |\[?(?:WARNING|ERROR|INFO)\b|\[?\d{4}-\d\d|srun:|slurmstepd)")
_NOT_FINAL = re.compile(
    r"warn|retry|retries|skipp|ignor|falling back|NCCL INFO|^\s*(?:\[W[\d ]|W\d{4} )", re.IGNORECASE
)
_CARRIES_ON = re.compile(r"\b(?:retrying|skipping|continuing|falling back)\b", re.IGNORECASE)
_RECEIVER_LEFT = ("BrokenPipeError", "ConnectionResetError", "EOFError")
_NATIVE = ("what():", "terminate called", "Fatal Python error")
_NATIVE_FRAME = ("frame #", "Exception raised from")
_THROWER = re.compile(r"(?:from |WorkNCCL::)checkTimeout")


class Parser:
    def __init__(self, source: str, signatures: Sequence[Signature], origin: Origin) -> None:
        self.events: list[Event] = []
        self.progress = Meter()
        self._following = 0
        self._followed_at = 0
        self._opening = _OPENING
        self._source = source
        self._signatures = signatures
        self._splitter = Splitter(origin)
        self._streams: dict[Origin, Stream] = {}
        self._entries: dict[Origin, dict[str, Any]] = {}  # unfinished entries of torchrun's failure table
        self._repeats: dict[object, Event] = {}
        self._layout: set[tuple[Kind, int]] = set()
        self._seen: Counter[str] = Counter()
        self._quoted = (0, 0)  # how many lines were quoted since this much progress
        self._pieces = 0
        self._fruitful = False
        self._line = 0
        self._quoted_line = -1  # the rest of it is evidence that rankwatch quotes
        self._stated = ""
        self._last_piece = ""  # of the line being read
        self._context: Callable[[], list[str]] = list

    @property
    def following(self) -> bool:
        """Whether the next line is wanted, whatever it holds."""
        went_on = self.progress.count - self._followed_at > _WENT_ON + len(self._streams)
        return (self._following > 0 and not went_on) or self._opening > 0

    def copy(self) -> Parser:
        """A parser that can read on without changing what this one has found."""
        growing = {id(stream.last) for stream in self._streams.values()}
        shared: dict[int, Any] = {id(event): event for event in self.events if id(event) not in growing}
        shared.update({id(signature): signature for signature in self._signatures})
        shared[id(self._repeats)] = {}
        return copy.deepcopy(self, shared)

    def read(self, line: bytes, number: int, context: Callable[[], list[str]]) -> bool:
        """Read one physical line; false if it meant nothing."""
        self._line, self._context, self._fruitful, self._last_piece = number, context, False, ""
        weight = 1 + len(line) // _LONG_LINE
        self._following -= weight
        self._opening = self._opening - weight if self.progress.count < _UNDER_WAY else 0
        for piece in self._splitter.split(line):
            self._pieces += 1
            if self._quoted_line != number and not self._read_piece(piece):
                self.progress.see(piece.text)
            self._last_piece = piece.text[-_LONG_LINE:]
        self._context = list
        if len(self.events) > MOST_EVENTS:
            self.events = thin_out(self.events, self.progress.count)
            self._repeats.clear()
        return self._fruitful

    def _read_piece(self, piece: Piece) -> bool:
        text = piece.text.strip()
        if not text or (text.startswith(_NATIVE_FRAME) and not self._stands_for_its_message(text)):
            return True
        stream = self._stream(piece.origin)
        if self._read_supervisor(piece, stream) or self._read_traceback_structure(piece, stream):
            self._follow()
            return True
        if self._read_launcher(piece, stream):
            return True
        return self._read_exception(piece, stream) or self._read_message(piece, stream)

    def _stands_for_its_message(self, frame: str) -> bool:
        """A log that starts inside a C++ stack has lost the message, but the function that threw tells its kind."""
        return bool(_THROWER.search(frame)) and not any(isinstance(event, Symptom) for event in self.events)

    def _stream(self, origin: Origin) -> Stream:
        stream = self._streams.pop(origin, None)
        if stream is None or self._pieces - stream.seen_at > _PATIENCE + 4 * len(self._streams):
            stream = Stream(seen_at=self._pieces)
        if len(self._streams) >= _MOST_STREAMS:
            del self._streams[next(iter(self._streams))]
        self._streams[origin] = stream
        return stream

    def _follow(self) -> None:
        self._following = _FOLLOW + len(self._streams)
        self._followed_at = self.progress.count
        self._fruitful = True

    def _read_supervisor(self, piece: Piece, stream: Stream) -> bool:
        if not piece.text.startswith(supervised.OPENING):
            stream.quoting = stream.quoting and piece.text.startswith("  ")
            if stream.quoting:
                self._quoted_line = self._line
                if stream.last and not stream.last.hits[0].signature.says:
                    summarised = replace(stream.last.hits[0].signature, says=piece.text.strip())
                    stream.last.hits = [Hit(summarised, stream.last.evidence)]
            return stream.quoting
        stream.quoting, stream.last, stream.message_lines = True, None, 0
        if kind := supervised.mark_in(piece.text):
            self._mark(piece, kind, 0)
        elif (stated := supervised.verdict_in(piece.text)) and stated.headline != self._stated:  # every node says it
            self._stated = stated.headline
            hit = Hit(Signature(supervised.SIGNATURE_NAME, stated.cause, (), "", ""), self._evidence(piece))
            stream.last = Symptom(hit.evidence, piece.origin, self.progress.count, Strength.CERTAIN, hits=[hit])
            stream.last.stated_ranks = stated.ranks
            self.events.append(stream.last)
        return True

    def _read_traceback_structure(self, piece: Piece, stream: Stream) -> bool:
        text = piece.text.strip()
        if tracebacks.HEADER in text:
            if text.startswith("Original"):
                stream.link = "original"
            if self._pieces - stream.seen_at > _ABANDONED + len(self._streams):
                stream.open = 0
            if not stream.open:
                stream.frames = []
            if not stream.open and not stream.link:
                stream.handled = tracebacks.announced_as_handled(self._context(), self._last_piece)
            stream.open += 1
            stream.message_lines = 0
        elif text.startswith(tracebacks.CHAINED):
            stream.link = "chained"
        elif tracebacks.HARMLESS.match(text):
            stream.harmless = True
        elif spawned := tracebacks.SPAWNED.match(text):
            stream.speaker = piece.origin._replace(local=int(spawned[1]))
        elif (rest := stream.add_frame(piece.text)) is not None:
            stream.message_lines = 0
            if stream.last and stream.last.native and not stream.open:
                # faulthandler lists the innermost frame first.
                stream.last.frame = stream.last.frame or user_frame(stream.frames)
                stream.frames, stream.wants_code = [], False
            elif rest.strip():
                self._read_rest_of_frame(piece._replace(text=rest, quote=rest.strip()), stream)
        elif text[0] in "│╭╰" or (text[0] == "|" and stream.boxed):
            stream.add_boxed_line(text)
            stream.boxed = True
        else:
            return False
        stream.seen_at = self._pieces
        return True

    def _read_rest_of_frame(self, piece: Piece, stream: Stream) -> None:
        """With the newlines lost, the code and then the exception follow a frame on its line."""
        start = tracebacks.exception_start(piece.text)
        stream.add_code(piece.text[:start])
        if start is not None:
            self._read_piece(piece._replace(text=piece.text[start:], quote=piece.text[start:]))

    def _read_launcher(self, piece: Piece, stream: Stream) -> bool:
        """True if the line reports an exit, and so is no part of a traceback."""
        text = piece.text.strip()
        if text.startswith("raise "):
            return False
        before = len(self.events)
        for meaning, fields in launchers.marks_and_exits(text):
            if isinstance(meaning, Kind):
                self._mark(piece, meaning, fields.get("number", 0))
            elif fields.get("code") != 0:
                self._exit(piece, meaning, fields)
        for fields in launchers.table_fields(text):
            entry = self._entries.setdefault(piece.origin, {})
            entry.update(fields)
            self._follow()
            if "rank" in fields:  # of use even if the log is cut before the entry ends
                placed = piece.origin._replace(rank=fields["rank"], local=fields["local"])
                self._mark(piece._replace(origin=placed), Kind.PLACED, 0)
            if "code" in fields:
                self._exit(piece, "table", self._entries.pop(piece.origin))
        if len(self._entries) > _MOST_STREAMS:
            self._entries.clear()
        for match in launchers.SIGNAL_IN_TABLE.finditer(text):
            self._quote_signal(piece, int(match[1]))
        if text.endswith("traceback :") and self.events and isinstance(last := self.events[-1], Exit):
            stream.speaker = piece.origin._replace(rank=last.rank)
        exited = any(isinstance(event, Exit) for event in self.events[before:])
        if exited and stream.find_exception(piece.text):
            self._close(stream)
            stream.last = None
        if exited:
            stream.message_lines = 0
            self._read_message(piece, stream)
        return exited

    def _quote_signal(self, piece: Piece, pid: int) -> None:
        for event in reversed(self.events[-64:]):
            if isinstance(event, Exit) and event.pid == pid and event.reporter == "table":
                event.evidence = self._evidence(piece, piece.quote.find("Signal "))
                return

    def _mark(self, piece: Piece, kind: Kind, number: int) -> None:
        if kind in (Kind.WORLD, Kind.PER_NODE, Kind.NODES, Kind.PRESENT):
            if (kind, number) in self._layout or len(self._layout) > _MOST_STREAMS:
                return
            self._layout.add((kind, number))
        elif kind is Kind.LAUNCH:
            self._layout.clear()
        self._fruitful = True
        last = self.events[-1] if self.events else None
        if isinstance(last, Mark) and (last.kind, last.number, last.origin) == (kind, number, piece.origin):
            self.events.pop()
        evidence = Evidence(piece.quote[:_QUOTE_WIDTH], self._source, self._line)
        self.events.append(Mark(evidence, piece.origin, self.progress.count, kind, number))

    def _exit(self, piece: Piece, reporter: str, fields: dict[str, Any]) -> None:
        self._follow()
        last = self.events[-1] if self.events else None
        if reporter == "mpi" and "task" not in fields and isinstance(last, Exit) and last.reporter == "mpi":
            fields = {"task": last.task, "host": last.host, **fields}  # Open MPI wraps its sentence
        evidence = self._evidence(piece, piece.quote.rfind("exits with return code"))
        self.events.append(Exit(evidence, piece.origin, self.progress.count, reporter, **fields))

    def _read_exception(self, piece: Piece, stream: Stream) -> bool:
        sole_writer = piece.origin.rank is not None
        found = None if piece.text.lstrip().startswith(_NATIVE) else stream.find_exception(piece.text, sole_writer)
        record = bool(_LOG_RECORD.match(piece.text))
        if found and piece.text[: found[1]].strip() and (record or not stream.open):
            found = None  # a sentence that mentions an exception
        if not found:
            if stream.wants_code and not record:
                stream.add_code(piece.text)
                return True
            return bool(stream.open) and (piece.text.startswith("    ") or piece.text.lstrip().startswith("raise "))
        name = found[0]
        if name.endswith("ProcessRaisedException") or (name == "Exception" and stream.in_spawns_join()):
            self._close(stream)
            stream.last = None
            self._exit(piece, "launcher", {})
        elif name.endswith("CalledProcessError") and (code := launchers.wrapped_job_status(piece.text)):
            self._close(stream)
            stream.last = None
            self._exit(piece, "launcher", {"code": code})
        elif stream.message_lines and not stream.open and not stream.link and _names_its_cause(stream, name):
            return False
        else:
            self._raise(piece, stream, name)
        return True

    def _raise(self, piece: Piece, stream: Stream, name: str) -> None:
        self._follow()
        traits = traits_of(stream.frames)
        if "in DataLoader worker process" in piece.text:
            traits |= {"loader"}
        raised = Raised(name, self._evidence(piece), user_frame(stream.frames), traits)
        raised.hits = self._hits(piece, traits)
        strength = self._strength(piece, stream, raised)
        symptom = stream.last
        if symptom and symptom.chain and stream.link and symptom.progress + 3 >= self.progress.count:
            # A worker's original traceback is printed after the exception that carried it to the rank.
            symptom.chain.insert(len(symptom.chain) - (stream.link == "original"), raised)
            del symptom.chain[_LONGEST_CHAIN // 2 : -_LONGEST_CHAIN // 2]
            if symptom.strength > Strength.HINT or "uncaught" in traits:
                symptom.strength = max(symptom.strength, strength)
        else:
            origin = stream.speaker or piece.origin
            symptom = Symptom(raised.evidence, origin, self.progress.count, strength, [raised])
            symptom.count = max(1, min(stream.open, piece.text.partition(": ")[0].count(name.rpartition(".")[2])))
            stream.open -= symptom.count - 1  # ranks that wrote their exception into one line
            self.events.append(symptom)
        self._close(stream)
        stream.last, stream.message_lines, stream.seen_at = symptom, _MESSAGE_LINES, self._pieces

    def _strength(self, piece: Piece, stream: Stream, raised: Raised) -> Strength:
        if stream.harmless or "cleanup" in raised.traits:
            return Strength.HINT
        if "tracker" in raised.traits and stream.open:
            return Strength.HINT
        if "sending" in raised.traits and raised.name in _RECEIVER_LEFT:
            return Strength.HINT  # a loader was dropped while its workers still had batches to hand over
        if "thread" in raised.traits:
            return Strength.LIKELY if raised.hits and "handoff" in raised.traits else Strength.HINT
        # torch puts [rankN]: before a traceback only in its hook for uncaught exceptions.
        if stream.speaker or f"[rank{piece.origin.rank}]: " in piece.quote:
            return Strength.CERTAIN
        if any(hit.signature.fatal for hit in raised.hits):
            return Strength.CERTAIN
        if stream.handled and stream.open:
            return Strength.LIKELY if "uncaught" in raised.traits else Strength.HINT
        if "uncaught" in raised.traits:
            return Strength.CERTAIN
        if not stream.frames and _NOT_FINAL.search(piece.text) and "NCCL_DEBUG" not in piece.text:
            return Strength.HINT
        return Strength.LIKELY

    @staticmethod
    def _close(stream: Stream) -> None:
        stream.open = max(0, stream.open - 1)
        if not stream.open:
            stream.frames = []
        stream.wants_code = stream.harmless = False
        stream.link, stream.speaker = "", None

    def _read_message(self, piece: Piece, stream: Stream) -> bool:
        text = piece.text.strip()
        native = text.startswith(_NATIVE)
        if native or _LOG_RECORD.match(text) or is_progress(text):
            stream.message_lines = 0
        if stream.message_lines and stream.last:
            stream.message_lines -= 1
            return self._continue_message(piece, stream, stream.last)
        hits = self._hits(piece, frozenset())
        if not hits:
            return False
        self._seen[hits[0].signature.name] += 1
        if self._seen[hits[0].signature.name] < _FLOOD or hits[0].signature.cause == "collective_timeout":
            self._fruitful = True
        fatal = native or any(hit.signature.fatal for hit in hits)
        last = stream.last
        if text.startswith("what():") and last and last.native and last.evidence.text.count("terminate called"):
            last.hits, last.evidence = hits + last.hits, hits[0].evidence
            stream.message_lines = _MESSAGE_LINES
            return True
        # In a timeout the numbers are the news; elsewhere, a line with other numbers only says the same again.
        wording = text if hits[0].signature.cause == "collective_timeout" else shape_of(text.encode())
        key = (piece.origin, self.progress.count, wording)
        earlier = None if native else self._repeats.get(key)
        if isinstance(earlier, Symptom):
            earlier.count += 1
            earlier.last_line = self._line
            return True
        strength = Strength.CERTAIN if fatal else Strength.HINT
        symptom = Symptom(hits[0].evidence, piece.origin, self.progress.count, strength, hits=hits, native=native)
        self.events.append(symptom)
        self._repeats[key] = symptom
        if fatal:
            self._follow()
        if native or ("NCCL" in text and fatal):
            stream.last, stream.message_lines, stream.seen_at = symptom, 4, self._pieces
        return True

    def _continue_message(self, piece: Piece, stream: Stream, symptom: Symptom) -> bool:
        raised = symptom.chain[-1] if symptom.chain else None
        if symptom.strength is Strength.LIKELY and _CARRIES_ON.search(piece.text):
            symptom.strength = Strength.HINT
        if raised and stream.boxed and stream.message_lines >= _MESSAGE_LINES - 3 and len(raised.evidence.text) > 60:
            # rich wraps a message at the terminal's width.
            joined = f"{raised.evidence.text} {piece.text.strip()}"[:_QUOTE_WIDTH]
            raised.evidence.text = joined
            raised.hits = [Hit(signature, raised.evidence) for signature in self._matching(joined, raised.traits)]
            return True
        hits = self._hits(piece, raised.traits if raised else frozenset())
        if any(hit.signature.fatal for hit in hits) and not piece.text.startswith(("nccl", " ")):
            stream.message_lines = 0
            return self._read_message(piece, stream)
        if not _NOT_FINAL.search(piece.text) or piece.text.startswith("nccl"):
            (raised.hits if raised else symptom.hits).extend(hits)
        if raised and not hits and not raised.sequel and raised.evidence.text.endswith(":"):
            raised.sequel = self._evidence(piece)
        return True

    def _matching(self, text: str, traits: frozenset[str]) -> list[Signature]:
        return [found for found in matching(text, self._signatures) if not found.within or found.within in traits]

    def _hits(self, piece: Piece, traits: frozenset[str]) -> list[Hit]:
        found = self._matching(piece.text, traits)
        if not found:
            return []
        lower = piece.quote.lower()
        evidence = self._evidence(piece, max(lower.find(phrase) for phrase in found[0].phrases))
        return [Hit(signature, evidence) for signature in found]

    def _evidence(self, piece: Piece, focus: int = 0) -> Evidence:
        text = piece.quote
        if len(text) > _QUOTE_WIDTH and focus > _QUOTE_WIDTH - 200:
            text = "..." + text[focus - 200 :]
        count = self._quoted[0] + 1 if self._quoted[1] == self.progress.count else 1
        self._quoted = count, self.progress.count
        context = self._context() if count <= _WITH_CONTEXT and len(self.events) < MOST_EVENTS // 4 else []
        return Evidence(text[:_QUOTE_WIDTH], self._source, self._line, context)


def _names_its_cause(stream: Stream, name: str) -> bool:
    """Whether a line that looks like an exception is part of the message before it, as torch.compile's are."""
    last = stream.last
    return bool(last and last.chain and not stream.frames and name != last.chain[-1].name) and (
        stream.message_lines >= _MESSAGE_LINES - 1
    )
