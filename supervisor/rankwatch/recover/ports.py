"""Move to another master port when the job's own is taken."""

from __future__ import annotations

import socket

from rankwatch.feature import Feature
from rankwatch.model import Verdict
from rankwatch.recover.plan import Plan


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))  # never listened on; the store will want it on every interface
        return int(probe.getsockname()[1])


class PortTuning(Feature):
    def prepare(self, verdict: Verdict, plan: Plan) -> None:
        if verdict.cause == "port_in_use":
            self.move(plan, free_port(), verdict.details.get("port"))

    def move(self, plan: Plan, port: int, taken: int | None = None) -> None:
        """Plan for `port`. Nodes that have agreed on one all call this."""
        command = self.job.command
        endpoint = command.option("rdzv-endpoint")
        if endpoint:
            host = endpoint.rpartition(":")[0] if endpoint.rpartition(":")[2].isdecimal() else endpoint
            plan.launcher_options["rdzv-endpoint"] = f"{host}:{port}"
        elif command.launcher:
            plan.launcher_options["master-port"] = str(port)
        else:
            plan.env["MASTER_PORT"] = str(port)
        old = taken or plan.changes.get("master_port")
        plan.changes["master_port"] = port
        plan.tuned[:] = [change for change in plan.tuned if not change.startswith("port ")]
        plan.tuned.append(f"port {old} -> {port}" if old else f"port {port}")
