"""Be a spare: import, wait, and on release take on the arguments, variables and streams of a cold start."""

from __future__ import annotations

import json
import os
import resource
import select
import sys
import time
from typing import Any, NoReturn

from .. import commands, link, state
from . import adoption, replay, streams
from . import recipe as recipes
from .disk import Files
from .preload import Preloader, Spoilt

_OOM_SCORE = "/proc/self/oom_score_adj"
_WAIT_TO_BE_ENDED = 120.0


def wait_as_launcher(order: dict[str, Any], program: str, launcher: str) -> None:
    ranks = adoption.start_ranks(order, _read(order)["ranks"])  # first, so that they inherit the real limits
    with _Waiting():
        link.emit("spare_waiting_sample", ranks=[rank.pid for rank in ranks])
        adoption.preload_launcher(launcher, program)
        files = Files()
        for module in list(sys.modules.values()):
            files.note(recipes.place_of(module))
        printed = streams.take_output()
        link.emit("spare_ready_sample")
        release = _await_release(files)
    _take_on(release)
    if changed := files.changed():
        link.emit("started_cold", reason=f"{changed} has changed", spares=[rank.pid for rank in ranks])
        for rank in ranks:
            rank.discard()
        _become(release["env"])
    replay.replay_output(printed)
    adoption.adopt(ranks)


def wait_as_rank(order: dict[str, Any]) -> None:
    recipe = _read(order)["ranks"][order.get("index", 0)]
    refused = {**recipe.get("refused", {}), **order.get("refused", {})}
    with _Waiting() as waiting:
        link.emit("spare_waiting_sample")
        printed = streams.take_output()
        preloader = Preloader(recipe, refused)
        try:
            imports = preloader.run()
        except Spoilt as spoilt:
            again = json.dumps({**order, "refused": {**refused, spoilt.name: spoilt.reason}})
            waiting.undo()
            streams.give_back({})
            os.chdir(recipe["cwd"])
            _become({**recipes.initial_environment(), state.SPARE: again})
        link.emit("spare_ready_sample", left=preloader.left)
        release = _await_release(preloader.files, order.get("socket"))
    _take_on(release)

    def go_cold(reason: str, nothing_done: bool) -> None:
        if nothing_done:
            link.emit("started_cold", reason=reason, local_rank=release["env"].get("LOCAL_RANK"))
            os.chdir(recipe["cwd"])
            _become(release["env"])
        link.emit("warm_start_differs", reason=reason)
        time.sleep(_WAIT_TO_BE_ENDED)
        os._exit(1)

    hidden = replay.Replay(imports, preloader.prelude, go_cold)
    changed = preloader.files.changed()
    if stale := f"{changed} has changed" if changed else hidden.staleness():
        go_cold(stale, True)
    replay.replay_output(printed)
    link.introduce_again()
    recipes.pass_on({**recipe, "refused": refused})
    hidden.start()


def _read(order: dict[str, Any]) -> Any:
    with open(order["recipes"]) as file:
        return json.load(file)


def _await_release(files: Files, from_launcher: int | None = None) -> dict[str, Any]:
    while link.channel is not None:
        if from_launcher is not None:
            poller = select.poll()
            for file in (from_launcher, link.channel.socket.fileno()):
                poller.register(file, select.POLLIN)
            if from_launcher in dict(poller.poll()):
                return adoption.receive_release(from_launcher)
        for message in link.channel.receive(None):
            if message["kind"] == "check_files":
                files.check_ahead()
            elif message["kind"] == "release":
                # Only the changes: a shim in front of the command may have set variables of its own.
                env = {**recipes.initial_environment(), state.SPARE: None, **message["changes"]}
                return {**message, "env": {name: value for name, value in env.items() if value is not None}}
    raise EOFError


def _become(env: dict[str, str]) -> NoReturn:
    os.execve(os.readlink("/proc/self/exe"), commands.own_command(), env)


def _take_on(release: dict[str, Any]) -> None:
    streams.give_back(release.get("streams", {}))
    before = recipes.initial_environment()
    del before[state.SPARE]
    recipes.change_environment(recipes.differences(before, release["env"]))
    own, count = commands.own_command(), len(sys.argv) - 1
    # The command as it was started has the interpreter and the program in front, in whatever form.
    arguments = release["argv"][release["old_length"] - count :]
    own[len(own) - count :] = sys.argv[1:] = arguments
    if hasattr(sys, "orig_argv"):
        sys.orig_argv[:] = own
    link.emit("spare_left_sample")


class _Waiting:
    """Until its release a spare is the OOM killer's first choice, dumps no core, and ends quietly on any trouble."""

    def __enter__(self) -> _Waiting:
        self._oom_score = _swap_oom_score("1000")
        self._core_limit = resource.getrlimit(resource.RLIMIT_CORE)
        resource.setrlimit(resource.RLIMIT_CORE, (0, self._core_limit[1]))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, (EOFError, KeyboardInterrupt)):
            link.emit("spare_left_sample")
        elif error is not None:
            link.emit("spare_failed_sample", reason=repr(error))
        if error is not None:
            os._exit(1)
        self.undo()

    def undo(self) -> None:
        _swap_oom_score(self._oom_score)
        if resource.getrlimit(resource.RLIMIT_CORE) == (0, self._core_limit[1]):
            resource.setrlimit(resource.RLIMIT_CORE, self._core_limit)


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
