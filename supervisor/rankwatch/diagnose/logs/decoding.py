"""Turns a file, however it was saved, into chunks of UTF-8."""

from __future__ import annotations

import codecs
import zlib
from collections.abc import Iterator
from itertools import chain
from typing import IO

from rankwatch.errors import RankwatchError

_CHUNK = 128 << 10
_SNIFF = 8192
_TEXT_BYTES = bytes(range(32, 256)) + b"\0\a\b\t\n\v\f\r\x1b"
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a checkpoint",
    b"BZh9": "compressed with bzip2",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
}


class NotALog(RankwatchError):
    """Empty or binary: an error where the user named the file, and passed over in a folder."""


def text_chunks(file: IO[bytes], name: str) -> Iterator[bytes]:
    chunks: Iterator[bytes] = iter(lambda: file.read(_CHUNK), b"")
    head = next(chunks, b"")
    if head.startswith(b"\x1f\x8b"):
        chunks = _gunzip(chain([head], chunks), name)
        head = next(chunks, b"")
    # A log that was truncated under a running job starts with a hole of NUL bytes.
    while head and not head.strip(b"\0 \t\r\n") and (following := next(chunks, b"")):
        head = b"\n" * min(head.count(b"\n"), _CHUNK) + following
    if not head.strip(b"\0 \t\r\n\xef\xbb\xbf\xff\xfe"):
        raise NotALog(f"{name} is empty")
    encoding = _wide_encoding(head)
    if encoding:
        decoder = codecs.getincrementaldecoder(encoding)(errors="replace")
        return (decoder.decode(chunk).encode() for chunk in chain([head], chunks))
    _refuse_binary(head, name)
    return chain([head], chunks)


def _gunzip(chunks: Iterator[bytes], name: str) -> Iterator[bytes]:
    """Unlike the gzip module, this gives all of an archive that was cut short, as a killed job's is."""
    inflater = zlib.decompressobj(wbits=31)
    for data in chunks:
        while data:
            if inflater.eof:
                if not data.strip(b"\0"):
                    break
                inflater = zlib.decompressobj(wbits=31)
            try:
                text = inflater.decompress(data, _CHUNK)
            except zlib.error as error:
                raise RankwatchError(f"{name} is a damaged gzip file ({error})") from None
            data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            if text:
                yield text
    yield inflater.flush()


def _wide_encoding(head: bytes) -> str | None:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return encoding
    sample = head[:_SNIFF]
    even, odd = sample[0::2].count(0), sample[1::2].count(0)
    if max(even, odd) > len(sample) // 3 and min(even, odd) <= len(sample) // 50:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _refuse_binary(head: bytes, name: str) -> None:
    for magic, kind in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise NotALog(f"{name} is {kind}, not a text log")
    sample = head.lstrip(b"\0")[:_SNIFF].replace(b"\0", b"")
    if len(sample.translate(None, _TEXT_BYTES)) > max(2, len(sample) // 20):
        raise NotALog(f"{name} is a binary file, not a text log")
