import re

import pytest

from logs.formats import LIB, SCRIPT, steps, traceback
from rankwatch.causes import CAUSES
from rankwatch.diagnose.logs import LiveLog, judge_exception, parse_signatures
from rankwatch.diagnose.logs.catalog import BUILT_IN
from rankwatch.diagnose.logs.sieve import Sieve
from rankwatch.diagnose.logs.signature import matching
from rankwatch.errors import RankwatchError

FRAME_WITH_TRAIT = {
    "": ("/srv/job/model.py", "forward"),
    "load": (f"{LIB}/torch/serialization.py", "load"),
    "shared": ("/usr/lib/python3.10/multiprocessing/synchronize.py", "__init__"),
    "handoff": (f"{LIB}/torch/multiprocessing/reductions.py", "rebuild_storage_fd"),
    "meeting": (f"{LIB}/torch/distributed/distributed_c10d.py", "init_process_group"),
    "running": (f"{LIB}/torch/distributed/elastic/rendezvous/dynamic_rendezvous.py", "num_nodes_waiting"),
    "objects": (f"{LIB}/torch/distributed/distributed_c10d.py", "all_gather_object"),
}
by_name = pytest.mark.parametrize("signature", BUILT_IN, ids=lambda signature: signature.name)


def test_the_catalog_is_well_formed():
    assert len({signature.name for signature in BUILT_IN}) == len(BUILT_IN)
    assert {signature.cause for signature in BUILT_IN} <= set(CAUSES)
    assert all(phrase == phrase.lower() for signature in BUILT_IN for phrase in signature.phrases)


@by_name
def test_a_sample_is_its_own_signatures_before_any_others(signature):
    found = [other for other in matching(signature.sample, BUILT_IN) if other.within in ("", signature.within)]
    assert found[0] is signature


@by_name
def test_a_sample_gives_its_cause(signature):
    if signature.fatal:
        live = LiveLog()
        live.feed(f"{steps(400)}{signature.sample}\n".encode())
        verdict = live.verdict()
    else:
        file, function = FRAME_WITH_TRAIT[signature.within]
        error = (
            signature.sample if re.match(r"[\w.]+Error: ", signature.sample) else f"RuntimeError: {signature.sample}"
        )
        verdict = judge_exception(traceback(error, frames=[*SCRIPT, (file, 1, function, "work()")]), 1)
    assert (verdict.cause, verdict.details["signature"]) == (signature.cause, signature.name)
    assert verdict.advice
    assert "{" not in verdict.summary


@pytest.mark.parametrize("padding", [0, 300])
def test_the_sieve_finds_every_phrase(padding):
    phrases = [phrase for signature in BUILT_IN for phrase in signature.phrases]
    for phrase in phrases[:: 1 + padding // 30]:
        lines = [f"nothing {'z' * index} here" for index in range(padding)] + [f"[7] x{phrase.upper()}y 0x1f"]
        assert list(Sieve(phrases).notable("\n".join(lines).encode())[0]) == [padding], phrase


def test_a_users_signature_beats_the_built_in_ones(report_on):
    entry = {
        "cause": "node_failure",
        "pattern": r"lustre client \d+ evicted",
        "summary": "Lustre dropped the node {really}.",
        "advice": "Tell the storage team.",
        "sample": "OSError: lustre client 7 evicted",
    }
    signatures = parse_signatures([entry], "rankwatch.yaml")
    error = "OSError: Lustre client 12 evicted: No space left on device"
    for verdict in (
        report_on(steps(400) + traceback(error, 1), signatures).verdict,
        report_on(steps(400) + "lustre client 3 evicted\n", signatures).verdict,
        judge_exception(traceback(error), 1, signatures=signatures),
    ):
        assert verdict.cause == "node_failure"
        assert (verdict.summary, verdict.advice) == ("Lustre dropped the node {really}.", ["Tell the storage team."])


def test_a_users_signature_that_is_not_fatal_needs_a_failure(report_on):
    signatures = parse_signatures([{"cause": "disk_full", "contains": "OST is full", "fatal": False}], "c.yaml")
    assert report_on("OST is full\n" + steps(2), signatures).verdict.cause == "none"
    assert report_on(traceback("OSError: OST is full", 2), signatures).verdict.ranks == [2]


@pytest.mark.parametrize(
    ("entry", "complaint"),
    [
        ("text", "must be a mapping"),
        ({"cause": "hang"}, "needs `contains` or `pattern`"),
        ({"cause": "hnag", "contains": "stuck"}, "'hnag' is not a cause"),
        ({"cause": "hang", "contains": "stuck", "regex": "x"}, "unknown key 'regex'"),
        ({"cause": "hang", "contains": 7}, "`contains` must be text"),
        ({"cause": "hang", "contains": "stuck", "advice": [1]}, "`advice` must be text"),
        ({"cause": "hang", "contains": "stuck", "sample": "fine"}, "own `sample`"),
        ({"cause": "hang", "pattern": "stuck ("}, "not a regular expression"),
        ({"cause": "hang", "pattern": r"\d+"}, "plain text"),
        ({"cause": "hang", "pattern": "stuck (a+)+b"}, "backtrack"),
        ({"cause": "hang", "pattern": "stuck (a|aa)*b"}, "backtrack"),
        ({"cause": "hang", "pattern": "stuck .*a.*b"}, "backtrack"),
        ({"cause": "hang", "pattern": "stuck " + "a?" * 30 + "a" * 30}, "backtrack"),
        ({"cause": "hang", "pattern": r"stuck (a)\1"}, "back references"),
    ],
)
def test_a_bad_signature_is_refused_with_its_place(entry, complaint):
    with pytest.raises(RankwatchError, match=r"^site\.yaml: signature 2: ") as refusal:
        parse_signatures([{"cause": "hang", "pattern": r"rank \d+ of \d+ is (stuck|gone).* now"}, entry], "site.yaml")
    assert complaint in str(refusal.value)
