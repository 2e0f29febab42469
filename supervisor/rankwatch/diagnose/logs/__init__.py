"""Reads the logs of a job and says what ended it.

Bytes go through `decoding`, `scanner` and `parser` to become events; `reasoning` turns an attempt's events into a
verdict. What the messages mean is data, in `catalog`.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rankwatch.diagnose.logs.advice import advise as advise
    from rankwatch.diagnose.logs.custom import parse_signatures as parse_signatures
    from rankwatch.diagnose.logs.frames import user_frame as user_frame
    from rankwatch.diagnose.logs.live import LiveLog as LiveLog
    from rankwatch.diagnose.logs.live import judge_exception as judge_exception
    from rankwatch.diagnose.logs.live import judge_signal as judge_signal
    from rankwatch.diagnose.logs.postmortem import read_logs as read_logs
    from rankwatch.diagnose.logs.signature import Signature as Signature

# Each is imported on first use: the supervisor of a healthy job needs few of them, and must start quickly.
_MODULES = {
    "LiveLog": "live",
    "Signature": "signature",
    "advise": "advice",
    "judge_exception": "live",
    "judge_signal": "live",
    "parse_signatures": "custom",
    "read_logs": "postmortem",
    "user_frame": "frames",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
