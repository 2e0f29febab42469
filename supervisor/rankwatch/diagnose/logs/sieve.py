"""Picks the few lines worth parsing out of a block, without running Python code for each line.

A line's *shape* is its letters, in lower case. A training log repeats a handful of shapes with other numbers, so
a block shrinks to a few distinct shapes, and only shapes never seen before are searched for phrases.
"""

from __future__ import annotations

import re
import string
from collections.abc import Iterable

_LOWER = bytes(range(256)).lower()
_DROPPED = bytes(set(range(256)) - set(string.ascii_letters.encode() + b"\n\x1b:"))
_COLOUR = re.compile(rb"\x1b[a-z]")  # what is left of an escape sequence in a shape

# Most phrases hold one of these, so one search stands in for many.
_STEMS = (
    b"error fail exit signal kill time nccl cuda memory terminat connect rank socket process checkpoint"
    b" train rendezvous exception launch gpu cancel worker node file fault abort invalid job"
).split()

_REMEMBERED_BYTES = 4 << 20
_PATIENCE = 50


def shape_of(data: bytes) -> bytes:
    return data.translate(_LOWER, _DROPPED)


class Sieve:
    def __init__(self, phrases: Iterable[str]) -> None:
        self._by_stem: dict[bytes, list[bytes]] = {}
        for shape in sorted({shape_of(phrase.encode()) for phrase in phrases}, key=len):
            stem = next((stem for stem in (*_STEMS, *self._by_stem) if stem in shape), shape)
            self._by_stem.setdefault(stem, []).append(shape)
        self._dull: set[bytes] = set()
        self._fruitless: dict[bytes, int] = {}
        self._remembered = 0

    def notable(self, block: bytes) -> dict[int, bytes]:
        """The shapes of the block's lines that hold a phrase, by index, in order."""
        shapes = shape_of(block).split(b"\n")
        unseen = list(set(shapes).difference(self._dull))
        if not unseen:
            return {}
        found = self._search(unseen)
        self._make_room(sum(map(len, unseen)) + 80 * len(unseen))
        self._dull.update(unseen)
        self._dull.difference_update(found)
        return {index: shape for index, shape in enumerate(shapes) if shape in found} if found else {}

    def disappointed_by(self, shape: bytes) -> None:
        """Stop offering lines, such as `top-1 error: 0.3`, that hold a phrase and never mean anything."""
        self._fruitless[shape] = self._fruitless.get(shape, 0) + 1
        if self._fruitless[shape] >= _PATIENCE:
            self._dull.add(shape)

    def _search(self, shapes: list[bytes]) -> set[bytes]:
        text = b"\n".join(shapes)
        if b"\x1b" in text:
            text = _COLOUR.sub(b"", text)
        present = [
            phrase for stem, group in self._by_stem.items() if stem in text for phrase in group if phrase in text
        ]
        if not present:
            return set()
        lines = text.split(b"\n")
        return {shape for phrase in present for shape, line in zip(shapes, lines) if phrase in line}

    def _make_room(self, size: int) -> None:
        self._remembered += size
        if self._remembered > _REMEMBERED_BYTES:
            self._dull.clear()
            self._fruitless.clear()
            self._remembered = size
