"""Be a spare: import, wait, and on release take on the arguments, variables and streams of a cold start."""

from __future__ import annotations

import json
import os
import sys

from .. import commands, link, state
from . import recipe as recipes
from .preload import Preloader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

_OOM_SCORE = "/proc/self/oom_score_adj"


def wait_as_launcher(order: dict[str, Any], program: str, launcher: str) -> None:
    from . import adoption

    ranks = adoption.start_ranks(order, _read(order)["ranks"])  # first, so that they inherit the real streams
    with _Waiting() as waiting:
        link.emit("spare_waiting_sample")
        adoption.preload_launcher(launcher, program)
        link.emit("spare_ready_sample")
        release = _from_supervisor()
    waiting.replay_output()
    _take_on(release)
    adoption.adopt(ranks)


def wait_as_rank(order: dict[str, Any]) -> None:
    recipe = _read(order)["ranks"][order.get("index", 0)]
    preloader = Preloader(recipe)
    with _Waiting() as waiting:
        link.emit("spare_waiting_sample")
        spoilt = preloader.run(order.get("limit"))
        if spoilt:
            link.emit("spare_cut_sample", reason=spoilt[1])
            waiting.undo()
            again = {**recipes.initial_environment(), state.SPARE: json.dumps({**order, "limit": spoilt[0]})}
            _become(commands.own_command(), again)
        link.emit("spare_ready_sample")
        if "socket" in order:
            from . import adoption

            release = adoption.receive_release(order["socket"])
        else:
            release = _from_supervisor()
    for number, file in release.get("streams", {}).items():
        os.dup2(file, number)
        os.close(file)
    waiting.replay_output()
    _take_on(release)
    link.introduce_again()
    recipes.pass_on(recipe)

    def start_cold(reason: str) -> None:
        link.emit("started_cold", reason=reason)
        os.chdir(recipe["cwd"])
        _become(commands.own_command(), release["env"])

    preloader.check_variables_at_import(start_cold)


def _read(order: dict[str, Any]) -> Any:
    with open(order["recipes"]) as file:
        return json.load(file)


def _from_supervisor() -> dict[str, Any]:
    while link.channel is not None:
        for message in link.channel.receive(None):
            if message["kind"] == "release":
                # Only the changes: a shim in front of the command may have set variables of its own.
                env = {**recipes.initial_environment(), state.SPARE: None, **message["changes"]}
                return {**message, "env": {name: value for name, value in env.items() if value is not None}}
    raise EOFError


def _become(argv: list[str], env: dict[str, str]) -> NoReturn:
    os.execve(os.readlink("/proc/self/exe"), argv, env)


def _take_on(release: dict[str, Any]) -> None:
    before = recipes.initial_environment()
    del before[state.SPARE]
    recipes.change_environment(recipes.differences(before, release["env"]))
    own, count = commands.own_command(), len(sys.argv) - 1
    # The command as it was started has the interpreter and the program in front, in whatever form.
    arguments = release["argv"][release["old_length"] - count :]
    own[len(own) - count :] = sys.argv[1:] = arguments
    if hasattr(sys, "orig_argv"):
        sys.orig_argv[:] = own


class _Waiting:
    """Until its release a spare prints nothing, is the OOM killer's first choice, and ends quietly on any trouble."""

    def __enter__(self) -> _Waiting:
        self._oom_score = _swap_oom_score("1000")
        self._streams = {number: (os.dup(number), _nameless_file()) for number in (1, 2)}
        for number, (_, capture) in self._streams.items():
            os.dup2(capture, number)
        self._printed: dict[int, bytes] = {}
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            if not isinstance(error, (EOFError, KeyboardInterrupt)):
                link.emit("spare_failed_sample", reason=repr(error))
            os._exit(1)
        self.undo()

    def undo(self) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        for number, (real, capture) in self._streams.items():
            self._printed[number] = os.pread(capture, 1 << 20, 0)
            os.dup2(real, number)
            os.close(real)
            os.close(capture)
        _swap_oom_score(self._oom_score)

    def replay_output(self) -> None:
        for number, printed in self._printed.items():
            while printed:
                printed = printed[os.write(number, printed) :]


def _nameless_file() -> int:
    """conda's Pythons have no `os.memfd_create`."""
    path = os.path.join(state.directory, f"{os.getpid()}.output")
    file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)
    os.unlink(path)
    return file


def _swap_oom_score(score: str) -> str:
    """Unlike a nice value, this can be undone without privileges."""
    try:
        with open(_OOM_SCORE) as file:
            old = file.read()
        with open(_OOM_SCORE, "w") as file:
            file.write(score)
    except OSError:
        return score
    return old
