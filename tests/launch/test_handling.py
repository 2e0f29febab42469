"""Reading from a shell script whether it acts on a command's failure."""

import pytest

from rankwatch.launch.handling import handles_failure

HANDLED = [
    "torchrun train.py --big || torchrun train.py",
    "torchrun train.py \\\n  --big \\\n  || true",
    "if ! torchrun train.py; then echo failed; fi",
    "if torchrun train.py\nthen echo good; fi",
    "for size in 8 4; do\n  torchrun train.py $size && break\ndone",
    "until torchrun train.py; do sleep 1; done",
    "torchrun train.py\n# see how it went\n\nif [ $? -ne 0 ]; then notify; fi",
    "torchrun train.py; code=$?",
    'RUN="torchrun train.py"\n$RUN --big || $RUN',
    'train() {\n  torchrun train.py "$@"\n}\ntrain --big || train',
    '"$@" || true',
    "(\n  set -e\n  torchrun train.py\n  echo done\n) || true",
    "torchrun train.py &\nsleep 1\nwait $! || echo failed",
    "trap 'exit 0' ERR\ntorchrun train.py",
]
PASSED_UP = [
    "torchrun train.py\necho done",
    "mkdir out || true\ntorchrun train.py\ncp -r out /results",
    "torchrun train.py  # or || something",
    "if [ -d data ]; then torchrun train.py; fi",
    "for rate in 1 2; do\n  torchrun train.py $rate\ndone\necho done",
    "torchrun train.py\npython plot.py || true",
]


@pytest.mark.parametrize("script", HANDLED)
def test_a_script_that_tests_the_status_handles_the_failure(script):
    assert handles_failure(script, "train.py", piped=False) is True


@pytest.mark.parametrize("script", PASSED_UP)
def test_one_that_only_goes_on_does_not(script):
    assert handles_failure(script, "train.py", piped=False) is None


@pytest.mark.parametrize(
    ("script", "handles"),
    [
        ("torchrun train.py | tee log || fallback", False),
        ("set -euo pipefail\ntorchrun train.py | tee log || fallback", True),
        ("set -o pipefail\ntorchrun train.py | tee log\necho done", None),
        ("torchrun train.py | tee log\n[ ${PIPESTATUS[0]} = 0 ] || fallback", True),
        ("torchrun train.py > >(tee log) || fallback", True),
    ],
)
def test_a_pipe_hides_the_status_unless_the_script_asks_for_it(script, handles):
    assert handles_failure(script, "train.py", piped=True) is handles
