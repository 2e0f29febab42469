"""The grammar of Python's tracebacks: plain, interleaved, pasted without indentation, boxed by rich."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace

from rankwatch.diagnose.logs.events import Origin, Symptom
from rankwatch.model import Frame

PHRASES = (
    "most recent call",
    '.py", line',
    "error:",
    "exception:",
    "keyboardinterrupt",
    "memoryerror",
    "exception ignored",
    "exception in thread",
    "error in atexit",
    "logging error",
    "exception was never retrieved",
    "terminated with the following error",
)

HEADER = "Traceback (most recent call last)"
CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
HARMLESS = re.compile(
    r"Exception ignored|Error in atexit|--- Logging error ---|Error in sys\.excepthook"
    r"|(?:Task|Future) exception was never retrieved"
)
SPAWNED = re.compile(r"-- Process (\d{1,6}) terminated with the following error")

_FRAME = re.compile(r'\s*File "([^"]{1,400})", line (\d{1,9})(?:,? in ?(\S{0,200}))?(.*)')
_BOXED_FRAME = re.compile(r"[│|] (\S{1,400}\.py|<[\w .]{1,60}>):(\d{1,9}) in ?([\w<>]{0,200})")
_WRAPPED_PATH = re.compile(r"[│|] (\S{40,400}) [│|]$")
_BOXED_CODE = re.compile(r"[│|] [❱>] {0,8}\d{1,9} (.*)")
_ENDING = r"(?:Error|Exception|Interrupt|Exit|Failure|NotMet|Iteration|Timeout|Expired|NotFound)"
_NAME = rf"(?:[A-Za-z_]\w{{0,60}}\.){{0,12}}(?:[A-Z_]\w{{0,80}}{_ENDING}|Exception)"
_EXCEPTION = re.compile(rf"({_NAME})(?::|$)")
_INNER_EXCEPTION = re.compile(rf"(?<![\w.'\"(])(?<!except )({_NAME}(?=: )|KeyboardInterrupt$|MemoryError$)")
_BARE_EXCEPTION = re.compile(rf"(?<= )(?<!raise )(?<!except ){_NAME}:?$")
_ODD_EXCEPTION = re.compile(
    r"((?:[a-z_]\w{0,60}\.){1,12}(?:[A-Z]\w{0,80}(?=: |$)|\w{0,20}(?:error|timeout)(?=: ))"
    r"|[A-Z][a-z]{1,30}(?:[A-Z][a-zA-Z]{1,30})(?=: |$))"
)
_ANY_NAME = re.compile(r"([A-Za-z_][\w.<>]{0,200})(?=: |$)")
_DOUBLED = re.compile(r"(\w+?(?:Error|Exception))[A-Z]")
_MOST_FRAMES = 200
_WENT_WRONG = re.compile(r"fail|error|exception|could not|cannot|unable|corrupt", re.IGNORECASE)
_GOES_ON = re.compile(r"\b(?:retrying|will retry|trying again|skipping|ignoring|continuing|falling back)\b", re.I)


def announced_as_handled(context: list[str], last_read: str) -> bool:
    """Whether the line before a traceback's header says what the script does about it, as logged exceptions do."""
    lines = [line for line in context if line]
    before = next((line for line, after in zip(lines, lines[1:]) if HEADER in after), last_read)
    return bool(_WENT_WRONG.search(before) and _GOES_ON.search(before))


def exception_start(text: str) -> int | None:
    """Where an exception begins in a text that starts as a line of code."""
    match = _INNER_EXCEPTION.search(text) or _BARE_EXCEPTION.search(text)
    return match.start() if match else None


@dataclass
class Stream:
    """Where one writer stands in its traceback. Ranks without a prefix share a stream, so several can be open."""

    open: int = 0
    frames: list[Frame] = field(default_factory=list)
    wants_code: bool = False
    boxed: bool = False
    unfinished: str = ""  # the start of a path that continues on the next line
    harmless: bool = False  # announced as ignored by Python
    handled: bool = False  # announced by the script as retried or skipped
    link: str = ""  # how the next exception belongs to the last: "chained" or "original"
    speaker: Origin | None = None  # whose traceback a launcher is about to quote
    last: Symptom | None = None
    message_lines: int = 0  # how many more lines may belong to the last exception's message
    quoting: bool = False  # inside a message of rankwatch's own
    seen_at: int = 0

    def add_frame(self, text: str) -> str | None:
        """Take in a frame line and return what follows on it; None for any other line."""
        match = _FRAME.match(text) or _BOXED_FRAME.match(text.lstrip().replace(" ", " " + self.unfinished, 1))
        if not match:
            return None
        self.unfinished = ""
        if len(self.frames) >= _MOST_FRAMES:
            del self.frames[_MOST_FRAMES // 2]
        self.frames.append(Frame(match[1], int(match[2]), match[3] or ""))
        self.wants_code = match.re is _FRAME
        return match[4] if match.re is _FRAME else ""

    def add_code(self, text: str) -> None:
        if self.frames:
            self.frames[-1] = replace(self.frames[-1], code=text.strip()[:200])
        self.wants_code = False

    def add_boxed_line(self, text: str) -> None:
        if match := _BOXED_CODE.match(text):
            self.add_code(match[1].replace("│", " ").rstrip("| "))
        # rich wraps a long path, and only such a line fills the box without a space.
        wrapped = _WRAPPED_PATH.match(text)
        self.unfinished = (self.unfinished + wrapped[1])[-400:] if wrapped else ""

    def _any_name(self, text: str, sole_writer: bool) -> re.Match[str] | None:
        """A class can have any name, but another rank's stray line can look like one too."""
        match = _ANY_NAME.match(text)
        if not match or self.wants_code:
            return None
        just_raised = self.frames[-1].code.startswith("raise ") and match[1].split(".")[-1] in self.frames[-1].code
        return match if just_raised or (sole_writer and match.end() < len(text)) else None

    def in_spawns_join(self) -> bool:
        return bool(self.frames) and self.frames[-1].file.endswith("spawn.py") and self.frames[-1].function == "join"

    def find_exception(self, text: str, sole_writer: bool = False) -> tuple[str, int] | None:
        """The name of the exception on this line, and where it starts."""
        indent = len(text) - len(text.lstrip())
        match = _EXCEPTION.match(text, indent)
        if not match and not text.startswith(("raise ", "except ", "#"), indent):
            match = _INNER_EXCEPTION.search(text)
        if not match and self.open and self.frames and not indent:
            match = _ODD_EXCEPTION.match(text) or self._any_name(text, sole_writer)
            if match and (match[1].endswith("Warning") or (self.wants_code and match.end() == len(text))):
                return None
        if not match:
            return None
        doubled = _DOUBLED.match(match[1])  # two ranks wrote their names at once
        return (doubled[1] if doubled and match[1].endswith(doubled[1]) else match[1]), match.start()
