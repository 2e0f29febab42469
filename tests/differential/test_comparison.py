"""The comparison finds each kind of harm, and lets a good recovery pass."""

import os
import pickle
import sqlite3
from contextlib import closing
from pathlib import PurePosixPath

import pytest

from differential.cases import Case
from differential.comparison import KINDS, harms
from differential.results import File, Result, read_files

PRESERVED = ".rankwatch-kept/preserved/1200/"


def result(status, stdout, files):
    files = {PurePosixPath(name): File(data) for name, data in files.items() if data is not None}
    return Result(status, stdout, files)


def state(epoch):
    return pickle.dumps({"epoch": epoch, "weights": [epoch / 7]}, protocol=4)


# A training of three epochs, whose first is its best, and the same when it fails in the third.
WHOLE = {"log": b"0\n1\n2\n", "best.pt": state(0), "last.pt": state(2), "epoch2.pt": state(2), "score": b"0.9\n"}
FAILED = {"log": b"0\n1\n", "best.pt": state(0), "last.pt": state(1), "epoch1.pt": state(1), "crash.txt": b"batch 7\n"}
RECOVERED = {**WHOLE, "crash.txt": FAILED["crash.txt"]}


def judge(kind, watched):
    return harms(KINDS[kind], result(1, b"a\nb\n", FAILED), watched, lambda: result(0, b"a\nb\nc\n", WHOLE))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, []),
        ({"log": b"0\n1\n1\n2\n"}, []),
        ({"log": b"2\n", PRESERVED + "log": b"0\n1\n"}, []),
        ({"best.pt": state(2), PRESERVED + "best.pt": state(0)}, []),
        ({"last.pt": pickle.dumps({"weights": [2 / 7], "epoch": 2}, protocol=5)}, []),
        ({"last.pt": state(3)}, ["last.pt is not that of an undisturbed run"]),
        ({"score": None}, ["score is missing"]),
        ({"log": b"0\n1\n"}, ["log lacks '2'"]),
        ({"log": b"2\n"}, ["log lacks '0' and 1 more", "log was overwritten and not preserved"]),
        ({"score": b"0.4\n", PRESERVED + "score": b"0.9\n"}, ["score has what an undisturbed run has not: '0.4'"]),
        (
            {"best.pt": state(2)},
            ["best.pt is not that of an undisturbed run", "best.pt was overwritten and not preserved"],
        ),
        ({"crash.txt": None}, ["crash.txt was deleted and not preserved"]),
        ({"last.pt.bak": state(1)}, ["last.pt.bak is extra"]),
    ],
)
def test_status_0_means_the_files_of_an_undisturbed_run(changes, expected):
    assert judge("recovered", result(0, b"a\nb\nb\nc\n", {**RECOVERED, **changes})) == expected


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, []),
        ({"log": b"0\n1\n1\n"}, []),
        ({"last.pt": state(2), "epoch1.pt": None, "epoch2.pt": state(2)}, []),
        ({"last.pt": state(0), PRESERVED + "last.pt": state(1)}, []),
        ({"last.pt": state(0)}, ["last.pt was overwritten and not preserved"]),
        ({"last.pt": state(0), PRESERVED + "last.pt": state(0)}, ["last.pt was overwritten and not preserved"]),
        ({"best.pt": state(2)}, ["best.pt was overwritten and not preserved"]),
        ({"epoch1.pt": None}, ["epoch1.pt was deleted and not preserved"]),
        ({"log": b""}, ["log was overwritten and not preserved"]),
    ],
)
def test_a_failed_job_keeps_what_it_would_have_kept(changes, expected):
    assert judge("lasting", result(1, b"a\nb\nb\n", {**FAILED, **changes})) == expected


@pytest.mark.parametrize(
    ("kind", "status", "stdout", "files", "expected"),
    [
        ("may_stop", 1, b"a\nb\n", FAILED, []),
        ("recovered", 1, b"a\nb\n", FAILED, ["not recovered: status 1"]),
        ("recovered", 0, b"a\nb\n", RECOVERED, ["standard output lacks 'c'"]),
        ("lasting", 0, b"a\nb\n", FAILED, ["a lasting bug ended with status 0"]),
        ("lasting", 2, b"a\nb\n", FAILED, ["status 2, not 1"]),
        ("lasting", 1, b"a\n", FAILED, ["standard output lost 'b'"]),
        ("sure", 1, b"a\nb\na\nb\n", FAILED, ["standard output repeats 'a' and 1 more"]),
        ("no_training", 0, b"a\nb\nc\n", RECOVERED, []),
        ("no_training", 0, b"a\nb\nc\n", {**RECOVERED, "log": b"0\n1\n1\n2\n"}, ["log repeats '1'"]),
    ],
)
def test_each_kind_has_its_demands(kind, status, stdout, files, expected):
    assert judge(kind, result(status, stdout, files)) == expected


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("mkdir rankwatch-runs; touch rankwatch-runs/report.json", []),
        ("exit 4", ["status 4, not 0"]),
        ("printf .", ["standard output differs: b'.', not b''"]),
        ("mkdir .rankwatch-kept", ["project/.rankwatch-kept is extra"]),
        ("rm latest", ["project/latest is missing"]),
        ("echo 2 >log", ["project/log differs"]),
        ("ln -sfn log latest", ["project/latest differs"]),
        ("chmod 600 log", ["project/log has mode 33152, not 33188"]),
        ("ln log ../rankwatch-runs", ["project/log has other_names ('rankwatch-runs',), not ()"]),
        ("setsid sh -c 'sleep 0.2; touch ../late' &", ["late is extra"]),
    ],
)
def test_a_healthy_job_may_differ_in_nothing(change, expected, tmp_path, monkeypatch):
    script = tmp_path / "healthy" / "job.sh"
    script.parent.mkdir()
    script.write_text('# Run: sh job.sh\numask 022; echo 1 >log; ln -s model latest; eval "$CHANGE"\n')
    before = Case(script).run(tmp_path, watched=False)
    monkeypatch.setenv("CHANGE", change)
    assert harms(KINDS["healthy"], before, Case(script).run(tmp_path, watched=False), None) == expected


def test_rows_of_a_database_count_like_lines(tmp_path):
    def after_inserting(*numbers):
        with closing(sqlite3.connect(tmp_path / "out.db")) as database, database:
            database.execute("create table if not exists t (n)")
            database.executemany("insert into t values (?)", zip(numbers))
        return Result(1, b"", read_files(tmp_path))

    (harm,) = harms(KINDS["no_training"], after_inserting(1, 2), after_inserting(2, 3), None)
    assert harm.startswith("out.db repeats") and "VALUES(2)" in harm


def test_the_watched_run_has_rankwatch_and_no_setting(tmp_path):
    script = tmp_path / "healthy" / "job.sh"
    script.parent.mkdir()
    script.write_text("# Run: sh job.sh\nenv\n")
    assert b"RANKWATCH_WARM_RESTART" not in Case(script).run(tmp_path, watched=True).stdout
    assert os.listdir(tmp_path / "rankwatch/project/rankwatch-runs")
