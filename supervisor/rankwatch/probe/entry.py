"""Decide what this process is, and install the parts of the probe that it needs."""

from __future__ import annotations

import gc
import os
import sys

from . import commands, hooks, state

# Each part is a module with an `install()`. These are loaded once torch is, so that other
# Python processes stay quick to start.
_TORCH_PARTS = ("steps", "trainings", "groups", "data", "saves", "device", "usage")
_NOT_OURS = ("rankwatch", *commands.COMMAND_RUNNERS)  # a nested supervisor brings its own probe


def start() -> None:
    command = commands.own_command()
    program, first_argument = commands.python_target(command)
    if os.path.basename(program) in _NOT_OURS:
        return
    is_launcher = commands.launcher_of(program, command[first_argument:])[0] is not None
    inside = os.environ.get(state.INSIDE)
    if inside == "script" or (inside == "python" and (is_launcher or _is_in_drivers_script())):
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
    _install("crashes", "children")
    if not is_launcher:
        hooks.when_imported("torch", lambda torch: _install(*_TORCH_PARTS))
    state.waiting = state.SPARE in os.environ
    if state.waiting:
        return
    if is_launcher:
        _start_in_launcher()
        return
    could_have_spare = _is_launchers_worker(program) or os.environ[state.OUTERMOST] == str(os.getpid())
    if could_have_spare and state.plan.get("settings", {}).get("warm_restart") != "off":
        from .warm import recipe

        hooks.attempt(recipe.start_noting)
    _start_in_program(program)


def wait_as_spare() -> None:
    """Returns once released, and the program then runs as if it had just been started."""
    import json

    from .warm import spare

    command = commands.own_command()
    program, first_argument = commands.python_target(command)
    launcher = commands.launcher_of(program, command[first_argument:])[0]
    order = json.loads(os.environ.pop(state.SPARE))
    if launcher:
        spare.wait_as_launcher(order, program, launcher)
    else:
        spare.wait_as_rank(order)
    state.plan.clear()
    _load_plan(program)
    state.waiting = False
    if launcher:
        _start_in_launcher()
    else:
        _start_in_program(program)


def _is_in_drivers_script() -> bool:
    """Restarting the Python program above would run the shell script between us twice."""
    from . import tree

    if tree.program_of(os.getppid()) not in commands.SHELLS or "-c" in tree.command_of(os.getppid())[:3]:
        return False
    from . import rank

    return rank.rank_above() is None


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
    link.introduce_again()
    link.emit("launcher")
    if state.plan.get("attempt", 0) > 1:
        _install("rendezvous")
    # Collecting garbage takes a tenth of torch's import and finds none. No code of the user's runs in a launcher.
    gc.disable()
    hooks.when_imported("torch", _collect_garbage_again)


def _collect_garbage_again(torch: object) -> None:
    gc.freeze()
    gc.enable()


def _start_in_program(program: str) -> None:
    from . import rank

    _install("resume", "whereabouts")
    if _is_launchers_worker(program):
        hooks.attempt(rank.become_rank, launched=True)


def _is_launchers_worker(program: str) -> bool:
    # multiprocessing's helpers are the launcher's children too, and run with `-c`.
    return os.environ.get(state.LAUNCHER_PID) == str(os.getppid()) and program != "-c"


def _install(*parts: str) -> None:
    for part in parts:
        hooks.attempt(_install_part, part)


def _install_part(part: str) -> None:
    __import__(f"{__package__}.{part}", fromlist=["install"]).install()
