"""A fault on the second node: one verdict, one restart, and the weights of an undisturbed run."""

import pytest
from harness import fired, starts, weights


def told(run):
    return [
        (attempt["cause"], attempt["ranks"], attempt["hosts"], attempt["summary"], attempt["action"], attempt["changes"])
        for attempt in run.report["attempts"]
    ]


def test_crash_on_the_second_node(nodes, undisturbed):
    first, second = nodes.pair("--fault=raise:1:8")
    assert nodes.finish(first, second) == [0, 0]
    assert first.verdicts == [("user_exception", [1]), ("none", [])]
    assert told(first) == told(second)
    assert "user_exception on rank 1 (node1)" in first.stderr
    assert [[start["step"] for start in starts(nodes.folder, rank)] for rank in (0, 1)] == [[0, 5], [0, 5]]
    assert weights(nodes.folder) == undisturbed
