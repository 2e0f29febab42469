"""What no node can see alone while the job runs well, from a small digest that each sends twice a minute."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from statistics import median

from rankwatch.diagnose.collectives import past_mismatch
from rankwatch.diagnose.stall_views import RankView
from rankwatch.model import Finding, Json
from rankwatch.text import name_ranks
from rankwatch.watch.state import Process

INTERVAL = 30.0
KEPT = 3  # a node is called slow only if this many of its digests in a row say so
_MOST_GROUPS = 4
_FEWEST_STEPS = 2
_NOTABLE_SHARE = 0.2


class Digester:
    def __init__(self, now: float) -> None:
        self._taken_at = now
        self._before: dict[int, tuple[float, int]] = {}

    def take(self, ranks: Mapping[int, Process], views: Sequence[Json], now: float) -> Json | None:
        """A digest, if one is due. Ranks of one node are compared there, so one of them stands for all."""
        seconds = now - self._taken_at
        if seconds < INTERVAL or not views:
            return None
        readings = {n: ((rank.pulse.get("data") or {}).get("waited", 0.0), rank.steps) for n, rank in ranks.items()}
        shares = [
            (waited - self._before[number][0]) / seconds
            for number, (waited, steps) in readings.items()
            if number in self._before and steps - self._before[number][1] >= _FEWEST_STEPS
        ]
        self._taken_at, self._before = now, readings
        view = min(views, key=lambda view: view["rank"])
        histories = [(key, group["history"]) for key, group in view["groups"].items() if group.get("history")]
        return {
            "rank": view["rank"],
            "histories": dict(histories[:_MOST_GROUPS]),
            "loading": round(min(shares), 3) if shares and len(shares) == len(ranks) else None,
        }


def histories_differ(digests: Sequence[Json]) -> bool:
    views = [
        RankView(digest["rank"], groups={key: {"history": history} for key, history in digest["histories"].items()})
        for digest in digests
    ]
    return past_mismatch(views) is not None


def slow_loading(nodes: Sequence[tuple[str, Sequence[int], Sequence[Json]]]) -> Finding | None:
    """`nodes` has each one's host, ranks and latest digests."""
    shares = {
        index: [digest["loading"] for digest in digests]
        for index, (_, _, digests) in enumerate(nodes)
        if len(digests) == KEPT and all(digest["loading"] is not None for digest in digests)
    }
    if len(shares) < 2:
        return None
    slowest = max(shares, key=lambda index: min(shares[index]))
    usual = median(max(own) for index, own in shares.items() if index != slowest)
    share = min(min(shares[slowest]), 1.0)
    if share - usual < _NOTABLE_SHARE:
        return None
    host, ranks, _ = nodes[slowest]
    return Finding(
        "straggler",
        list(ranks),
        f"{host} ({name_ranks(ranks)}) keeps the other nodes waiting: it spends {share:.0%} of its time "
        f"in data loading, and they spend {usual:.0%}.",
        ["Compare its disk, its link to the storage and its CPU load with the other nodes'."],
    )
