"""Reads the logs of a job and says what ended it.

Bytes go through `decoding`, `scanner` and `parser` to become events; `reasoning` turns an attempt's events into a
verdict. What the messages mean is data, in `catalog`.
"""

from rankwatch.diagnose.logs.advice import advise
from rankwatch.diagnose.logs.custom import parse_signatures
from rankwatch.diagnose.logs.frames import user_frame
from rankwatch.diagnose.logs.live import LiveLog, judge_exception, judge_signal
from rankwatch.diagnose.logs.postmortem import read_logs
from rankwatch.diagnose.logs.signature import Signature

__all__ = [
    "LiveLog",
    "Signature",
    "advise",
    "judge_exception",
    "judge_signal",
    "parse_signatures",
    "read_logs",
    "user_frame",
]
