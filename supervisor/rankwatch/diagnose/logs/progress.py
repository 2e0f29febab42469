"""Recognises lines that show training going on: an error followed by them did not end the job."""

from __future__ import annotations

import re

_PROGRESS = re.compile(
    r"(?:loss|\bacc|\bppl|reward)[\w/@-]{0,20}['\"]?[ :=]{1,6}(?:-?\d|nan|tensor)"
    r"|(?:\b|_)(?:epoch|ep|step|iter|iteration|it|batch|pass|update|round)s?['\"]?[ :=#\[(]{1,12}\d"
    r"|\d ?(?:it/s|s/it|s/step|steps?/s|samples/s|img/s|task/s|tok(?:ens)?/s)|\[ *\d{1,9}/\d{1,9}\]",
    re.IGNORECASE,
)
_NOT_PROGRESS = re.compile(r"error|exception|fail|retry|skipping|nccl |srun:|slurmstepd|wandb:|resum", re.IGNORECASE)
_SAMPLE = 24


def is_progress(text: str) -> bool:
    text = text[-400:]
    return bool(_PROGRESS.search(text)) and not _NOT_PROGRESS.search(text)


def estimate(lines: list[bytes], times: int = 1) -> int:
    """About how many of the lines show progress, judged by a sample of them; exact for a few lines."""
    stride = 1 + len(lines) // _SAMPLE if times == 1 else 1 + len(lines) // 4
    sample = (line[-1200:].decode(errors="replace") for line in lines[::-stride])
    return sum(min(3, sum(map(is_progress, text.split("\r")[-4:]))) for text in sample) * stride * times
