"""Streams bytes through the sieve to the parser, in bounded memory."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from rankwatch.diagnose.logs import launchers, supervised, tracebacks
from rankwatch.diagnose.logs.catalog import BUILT_IN
from rankwatch.diagnose.logs.events import Origin, Stretch
from rankwatch.diagnose.logs.parser import Parser
from rankwatch.diagnose.logs.pieces import LONGEST, clean
from rankwatch.diagnose.logs.sieve import Sieve
from rankwatch.diagnose.logs.signature import Signature
from rankwatch.text import shorten

BLOCK = 128 << 10
_OVERLAP = 400  # read twice where a line has to be cut, so that no message is cut in both parts
_TAIL = 1024  # all that is looked at of a block with nothing notable
_CONTEXT_LINES = 2
_CONTEXT_WIDTH = 240


class Scanner:
    """Reads one stream of UTF-8."""

    def __init__(self, source: str, signatures: Sequence[Signature] = (), origin: Origin | None = None) -> None:
        known = (*signatures, *BUILT_IN)
        self._parser = Parser(source, known, origin or Origin())
        phrases = [phrase for signature in known for phrase in signature.phrases]
        self._sieve = Sieve([*phrases, *launchers.PHRASES, *tracebacks.PHRASES, supervised.OPENING])
        self._pending = bytearray()
        self._line = 1  # the number of the first pending line
        self._before: list[bytes] = []

    def feed(self, chunk: bytes) -> None:
        view = memoryview(chunk)
        for start in range(0, len(view), BLOCK):
            self._pending += view[start : start + BLOCK]
            if len(self._pending) >= BLOCK:
                self._read_whole_lines()
            if len(self._pending) >= BLOCK:
                self._read_part_of_line()

    def found(self) -> Stretch:
        """All that was found so far. More may be fed afterwards, so an unfinished line is read on a copy."""
        self._read_whole_lines()
        parser = self._parser
        if self._pending.strip():
            rest = bytes(self._pending)
            parser = parser.copy()
            parser.read(rest, self._line, partial(_context, [*self._before, rest], len(self._before)))
        return Stretch(list(parser.events), 0, parser.progress.count, self._line)

    def finish(self) -> Stretch:
        self._pending += b"\n"
        return self.found()

    def _read_whole_lines(self) -> None:
        end = self._pending.rfind(b"\n")
        if end >= 0:
            block = bytes(memoryview(self._pending)[:end])
            del self._pending[: end + 1]
            self._read(block)

    def _read_part_of_line(self) -> None:
        redraw = self._pending.rfind(b"\r")
        if redraw > BLOCK // 2:
            block = bytes(self._pending[:redraw])
            del self._pending[:redraw]
            # Redrawn progress bars are sifted one by one, like lines, but share a line number.
            self._read(block.replace(b"\r", b"\n"), step=0)
        else:
            block = bytes(self._pending)
            del self._pending[:-_OVERLAP]
            windows = (block[start : start + LONGEST] for start in range(0, len(block), LONGEST - _OVERLAP))
            self._read(b"\n".join(windows), step=0)

    def _read(self, block: bytes, step: int = 1) -> None:
        notable, count = self._sieve.notable(block)
        number = self._line
        self._line += count * step
        parser = self._parser
        if not notable and not parser.following:
            tail = block[-_TAIL:].split(b"\n")
            parser.progress.skim(tail, len(block) // _TAIL + 1)
            self._before = tail[-_CONTEXT_LINES:]
            return
        first = len(self._before)
        lines = self._before + block.split(b"\n")
        position = first

        def read(at: int) -> bool:
            return parser.read(lines[at], number + (at - first) * step, partial(_context, lines, at))

        for index, shape in (*notable.items(), (len(lines) - first, None)):
            if shape is not None and self._sieve.gives_up_on(shape):
                continue
            target = index + first
            while position < target and parser.following:
                read(position)
                position += 1
            parser.progress.skim(lines[position:target])
            if shape is not None:
                self._sieve.record(shape, read(target))
            position = target + 1
        self._before = [line[-1000:] for line in lines[-_CONTEXT_LINES:]]


def _context(lines: list[bytes], index: int) -> list[str]:
    around = lines[max(0, index - _CONTEXT_LINES) : index + _CONTEXT_LINES + 1]
    last_drawn = (line.rstrip(b"\r").rpartition(b"\r")[2][: 4 * _CONTEXT_WIDTH] for line in around)
    return [shorten(clean(line).rstrip(), _CONTEXT_WIDTH) for line in last_drawn]
