"""Files, folders and attempts."""

import gzip
import io
import json
import os
import subprocess
import sys

import pytest

from logs.formats import BANNER, CAUGHT, OOM, RESET, cancelled, first_failure, gives_up, steps, traceback
from rankwatch.diagnose.logs import read_logs
from rankwatch.errors import RankwatchError
from rankwatch.model import Attempt, Evidence, Frame, Verdict
from rankwatch.report.terminal import render_attempt

KEY = "KeyError: 'label'"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return [str(folder)]


def history(report):
    return [(attempt.verdict.cause, attempt.verdict.ranks, attempt.action) for attempt in report.attempts]


def test_the_culprit_is_in_another_nodes_file(tmp_path):
    files = {
        "n1.out": steps(),
        "n1.err": traceback(RESET) + gives_up({0: 1}, [1]),
        "n2.out": "",
        "n2.err.gz": gzip.compress((traceback(OOM) + gives_up({1: 1}, [0], 2, "n2")).encode()),
        "model.pt": b"PK\x03\x04",
    }
    verdict = read_logs(write(tmp_path, files)).verdict
    assert (verdict.cause, verdict.ranks, verdict.hosts) == ("cuda_oom", [3], ["n2"])
    assert (verdict.evidence[0].source, verdict.evidence[0].line) == ("n2.err.gz", 6)


def test_torchruns_log_dir_with_two_attempts(tmp_path):
    recorded = {"message": {"message": KEY, "extraInfo": {"py_callstack": traceback(KEY, frames=CAUGHT)}}}
    files = {
        "none_x/attempt_0/0/stderr.log": traceback(OOM),
        "none_x/attempt_1/0/stderr.log": traceback(RESET),
        "none_x/attempt_1/1/error.json": json.dumps(recorded),
        "none_x/attempt_1/2/error.json": '{"message": {"mess',
    }
    assert history(read_logs(write(tmp_path, files))) == [("cuda_oom", [0], "restart"), ("user_exception", [1], "none")]


def test_a_local_rank_in_one_of_several_nodes_folders_is_not_global(tmp_path):
    files = {"job_a/attempt_0/0/stderr.log": traceback(RESET), "job_b/attempt_0/1/stderr.log": traceback(KEY)}
    assert read_logs(write(tmp_path, files)).verdict.ranks == []
    assert read_logs(write(tmp_path, {"job_b/attempt_0/0/stderr.log": traceback(RESET, 2)})).verdict.ranks == [3]


def test_submitit_names_its_files_by_rank(tmp_path):
    files = {"81_0_log.err": traceback(RESET), "81_5_log.err": traceback(KEY), "81_5_log.out": steps()}
    assert read_logs(write(tmp_path, files)).verdict.ranks == [5]


def test_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(traceback(KEY, 1).encode())))
    assert read_logs(["-"]).verdict.evidence[0].source == "standard input"


def test_a_gzip_file_in_parts_and_cut_short(report_on):
    noise = "".join(f"{os.urandom(20).hex()}\n" for _ in range(300))
    log = gzip.compress(steps().encode()) + gzip.compress((traceback(KEY, 1) + noise).encode())
    assert report_on(log[:-500]).verdict.ranks == [1]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \n\0\0", "is empty"),
        (bytes(range(256)) * 9, "is a binary file"),
        (b"PK\x03\x04 and more", "zip archive or a checkpoint"),
        (b"\x1f\x8b and no more gzip", "damaged gzip"),
    ],
)
def test_what_is_no_log_is_refused(report_on, content, complaint):
    with pytest.raises(RankwatchError, match=rf"job\.log .*{complaint}"):
        report_on(content)


def test_what_cannot_be_read_is_refused(tmp_path):
    with pytest.raises(RankwatchError, match=r"gone\.log: No such file"):
        read_logs([str(tmp_path / "gone.log")])
    with pytest.raises(RankwatchError, match="holds no log"):
        read_logs([str(tmp_path)])


def test_evidence_deep_in_a_log_has_its_line_and_context(report_on):
    evidence = report_on(steps(30_000) + traceback(KEY, 1) + "bye\n").verdict.evidence[0]
    assert evidence.line == 30_006
    assert evidence.context[1:4] == ["[rank1]:     loss = step(batch)", evidence.text, "bye"]


def test_appended_attempts_and_the_last_decides(report_on):
    first = BANNER + steps() + traceback(OOM, 1) + gives_up({1: 1}, [0])
    second = BANNER + steps() + cancelled("TIME LIMIT")
    report = report_on(first + second + BANNER + steps() + "Training finished\n")
    assert history(report) == [("cuda_oom", [1], "restart"), ("time_limit", [], "requeue"), ("none", [], "none")]
    assert report.outcome == "succeeded"
    assert report_on(first + second).outcome == "failed"
    assert report_on(first + BANNER + steps()).outcome == "unknown"
    assert report_on(first + BANNER + steps() + cancelled()).outcome == "stopped"


def test_torchrun_restarts_without_a_word(report_on):
    log = traceback(OOM, 1) + first_failure({1: 1}, [0]) + steps() + traceback(KEY, 0) + gives_up({0: 1}, [1])
    assert history(report_on(log)) == [("cuda_oom", [1], "restart"), ("user_exception", [0], "none")]


def test_two_nodes_logs_in_one_file_are_one_attempt(report_on):
    culprit = BANNER + steps() + traceback(KEY, 1) + gives_up({1: 1}, [0])
    victim = BANNER + steps() + traceback(RESET, 2) + gives_up({0: 1}, [1], 2, "n2", "03:14:09")
    for log in (culprit + victim, victim + culprit):
        assert history(report_on(log)) == [("user_exception", [1], "none")]


def test_other_failures_become_findings(report_on):
    survived = traceback("OSError: [Errno 24] Too many open files", frames=CAUGHT) + steps()
    report = report_on(survived + traceback(KEY, 1) + traceback(OOM, 2))
    assert [(finding.kind, finding.ranks) for finding in report.findings] == [("fd_exhausted", []), ("cuda_oom", [2])]


def test_the_supervisors_verdicts_stand_and_its_quotes_are_not_read_again(report_on):
    quote = Evidence(f"[rank0]: {OOM}", "probe")
    hang = Verdict("hang", [1, 2, 5], "Three ranks stand still.", evidence=[quote], frame=Frame("a.py", 1, "f"))
    said = render_attempt(Attempt(hang, reason="restart 1 of 3"), ["If it was that, CUDA out of memory."]) + "\n"
    report = report_on(steps() + traceback(RESET, 0) + said * 2 + steps() + "rankwatch: the job finished\n")
    assert history(report) == [("hang", [1, 2, 5], "restart"), ("none", [], "none")]
    assert (report.outcome, report.attempts[0].verdict.summary) == ("succeeded", "Three ranks stand still.")


def test_the_labelled_logs_meet_their_targets(shared, pytestconfig):
    scorer = pytestconfig.rootpath / "scripts" / "score_logs.py"
    result = subprocess.run([sys.executable, scorer, shared / "logs"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_scorer_reports_a_miss(tmp_path, pytestconfig):
    label = json.dumps({"cause": "cuda_oom", "ranks": [0], "evidence": "memory"})
    write(tmp_path, {"case/job.log": traceback(KEY, 1), "case/expected.json": label})
    scorer = pytestconfig.rootpath / "scripts" / "score_logs.py"
    result = subprocess.run([sys.executable, scorer, tmp_path], capture_output=True, text=True)
    assert result.returncode == 1
    assert "MISS case: cause, decisive line, exact ranks, no wrong rank" in result.stdout
