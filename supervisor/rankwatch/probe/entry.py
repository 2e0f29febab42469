"""Decide what this process is, and install the parts of the probe that it needs."""

from __future__ import annotations

import os
import sys

from . import commands, state

# Each part is a module with an `install()`.
_PARTS = ("crashes", "children", "resume")
# Loaded once torch is, so that other Python processes stay quick to start.
_TORCH_PARTS = ("steps", "groups", "data", "saves", "device", "usage")


def start() -> None:
    command = commands.own_command()
    program, first_argument = commands.python_target(command)
    if os.path.basename(program) == "rankwatch":
        return  # a nested supervisor brings its own probe
    is_launcher = commands.launcher_of(program, command[first_argument:])[0] is not None
    inside = os.environ.get(state.INSIDE)
    if inside == "script" or (inside == "python" and is_launcher):
        if program != "-" and not commands.started_as_one_of_many(os.environ, is_launcher):
            from . import holder

            holder.hand_over(command)
        os.environ[state.INSIDE] = "launcher" if is_launcher else "python"

    os.environ.setdefault(state.OUTERMOST, str(os.getpid()))
    _load_plan(program)
    if "SLURM_JOB_ID" in os.environ:
        _install("scheduler")
    if not os.path.isdir(state.directory):
        return  # another node or a container, where no supervisor would answer

    from . import api, link  # noqa: F401  (`rankwatch.heartbeat` finds `api` in sys.modules)

    link.join_attempt()
    if is_launcher:
        _start_in_launcher()
    else:
        _start_in_program(program)


def _load_plan(program: str) -> None:
    import json

    state.plan.update(json.loads(os.environ.get(state.PLAN, "{}")))
    # Present only where the supervisor cannot see the script's command line, as in a shell script that is rerun.
    edit = state.plan.get("arguments")
    if edit and edit["script"] == program:
        sys.argv[1:] = commands.edit_arguments(sys.argv[1:], edit)


def _start_in_launcher() -> None:
    from . import link

    state.role = "launcher"
    os.environ[state.LAUNCHER_PID] = str(os.getpid())
    link.emit("launcher")
    _install("crashes", "children")


def _start_in_program(program: str) -> None:
    from . import hooks, rank

    _install(*_PARTS)
    hooks.when_imported("torch", lambda torch: _install(*_TORCH_PARTS))
    # multiprocessing's helpers are the launcher's children too, and run with `-c`.
    if os.environ.get(state.LAUNCHER_PID) == str(os.getppid()) and program != "-c":
        hooks.attempt(rank.become_rank)


def _install(*parts: str) -> None:
    from . import hooks

    for part in parts:
        if os.path.exists(os.path.join(os.path.dirname(__file__), part + ".py")):
            hooks.attempt(_install_part, part)


def _install_part(part: str) -> None:
    __import__(f"{__package__}.{part}", fromlist=["install"]).install()
