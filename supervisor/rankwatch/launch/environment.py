"""The command line and environment with which one attempt starts."""

from __future__ import annotations

import json
import os
from dataclasses import replace

from rankwatch.launch.command import Command
from rankwatch.probe import state
from rankwatch.recover.plan import Plan
from rankwatch.settings import Settings

_BOOT_FOLDER = os.path.join(os.path.dirname(os.path.abspath(state.__file__)), "boot")
_PROBE_SETTINGS = (
    "extend_timeouts",
    "max_pause",
    "max_save_wait",
    "protect_checkpoints",
    "skip_bad_samples",
    "verify_resume",
    "warm_restart",
)


def command_for_attempt(
    command: Command, plan: Plan, settings: Settings, *, number: int, launch: str, directory: str
) -> Command:
    probe_plan = {
        **plan.probe,
        "attempt": number,
        "checkpoint": plan.checkpoint,
        "changes": plan.changes,
        "settings": {name: getattr(settings, name) for name in _PROBE_SETTINGS},
    }
    # Restarts are ours: torchrun's own would neither resume nor be seen.
    options: dict[str, str | None] = {"max-restarts": "0"} if command.option("max-restarts") else {}
    command = command.with_options({**options, **plan.launcher_options})
    if plan.arguments and "script" in plan.arguments:
        probe_plan["arguments"] = plan.arguments
    elif plan.arguments:
        command = command.with_arguments(plan.arguments)

    hands_over = command.kind != "tasks" and not (command.kind == "script" and settings.rerun_script)
    python_path = [entry for entry in command.env.get("PYTHONPATH", "").split(":") if entry != _BOOT_FOLDER]
    env = {
        **command.env,
        **plan.env,
        "PYTHONPATH": ":".join([_BOOT_FOLDER, *(python_path if python_path != [""] else [])]),
        state.BOOT: os.path.join(_BOOT_FOLDER, "sitecustomize.py"),
        state.DIRECTORY: directory,
        state.ATTEMPT: launch,
        state.INSIDE: command.kind if hands_over else "sealed",
        state.PLAN: json.dumps(probe_plan),
    }
    env.pop(state.OUTERMOST, None)  # each supervised command starts a tree of its own
    if plan.checkpoint:
        env["RANKWATCH_CHECKPOINT"] = plan.checkpoint
    return replace(command, env=env)
