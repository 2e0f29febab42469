"""The adapter to torch.distributed's private parts. Each is optional: where one is missing, so is its reading."""

from __future__ import annotations

import json
import os
import sys
from datetime import timedelta

from . import hooks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

MODULE = "torch.distributed.distributed_c10d"

_RECORDERS = {"nccl": "_dump_nccl_trace_json", "gloo": "_dump_fr_trace_json"}
_ENTRY_START = b'{"collective_seq_id"'  # the recorder writes each entry's keys in alphabetical order
_UNUSED_TAG = 0x7A11_0000
_decoder = json.JSONDecoder()


def _optional(read: Callable[[], Any]) -> Any:
    try:
        return read()
    except Exception:
        return None


def is_loaded() -> bool:
    return MODULE in sys.modules


def wrap_function(name: str, make_wrapper: Callable[[Any], Any]) -> None:
    """Wrap a function of distributed_c10d, and its alias in `torch.distributed`."""
    module, package = sys.modules[MODULE], sys.modules["torch.distributed"]
    original = getattr(module, name, None)
    if original is not None:
        hooks.wrap(module, name, make_wrapper)
        if getattr(package, name, None) is original:
            setattr(package, name, getattr(module, name))


def wrap_group_creation(make_wrapper: Callable[[Any], Any]) -> None:
    """Every way to make a group but `split_group` comes through here, after the store has been given its timeout."""
    wrap_function("_new_process_group_helper", make_wrapper)


def wrap_timeout_change(make_wrapper: Callable[[Any], Any]) -> None:
    wrap_function("_set_pg_timeout", make_wrapper)


def wrap_group_method(name: str, make_wrapper: Callable[[Any], Any]) -> None:
    group_class = sys.modules[MODULE].ProcessGroup
    if hasattr(group_class, name):
        hooks.wrap(group_class, name, make_wrapper)


def move_options_timeout(arguments: dict[str, Any], old: Any, new: Any) -> None:
    """NCCL's options hold the timeout too, and torch warns if the two differ."""
    for name in ("backend_options", "pg_options"):
        if getattr(arguments.get(name), "_timeout", None) == old:
            arguments[name]._timeout = new


def _table(name: str) -> Any:
    module = sys.modules[MODULE]
    return getattr(getattr(module, "_world", None), name, None) or getattr(module, "_" + name, {})


def groups() -> list[Any]:
    """The live groups that this rank belongs to."""
    return [group for group in list(_table("pg_map")) if hasattr(group, "rank")]


def has_nccl() -> bool:
    return bool(_optional(lambda: sys.modules[MODULE].is_nccl_available()))


def is_live(group: Any) -> bool:
    return group in _table("pg_map")


def default_group() -> Any:
    return _optional(lambda: sys.modules[MODULE].GroupMember.WORLD)


def name_of(group: Any) -> str | None:
    name = _table("pg_names").get(group)
    return None if name is None else str(name)


def members_of(group: Any) -> list[int] | None:
    """None until torch has finished making the group."""
    members = _table("pg_group_ranks").get(group)
    return sorted(members) if members else None


def backends_of(group: Any) -> dict[str, str | None]:
    """Each backend's name, with the device to ask for it by if the group has several."""
    config = _table("pg_backend_config").get(group) or _table("pg_map")[group][0]
    devices = {backend: device for device, _, backend in (part.rpartition(":") for part in str(config).split(","))}
    return dict(devices) if len(devices) > 1 else dict.fromkeys(devices)


def _backend(group: Any, device: str) -> Any:
    return group._get_backend(sys.modules["torch"].device(device))


def sequence_number(group: Any, device: str | None) -> int | None:
    """Rises on entering a collective, DDP's own included. On newer torch, gloo also counts sends and receives."""
    number = _optional(lambda: (_backend(group, device) if device else group)._get_sequence_number_for_group())
    return number if isinstance(number, int) else None


def nccl_error(group: Any) -> str:
    """What NCCL's watchdog has found: "TIMEOUT", "COMM_ERROR", "REMOTE_ERROR" or nothing."""
    name = _optional(lambda: _backend(group, "cuda").get_error().name)
    return name if name and name != "SUCCESS" else ""


def close_gloo_connections(group: Any) -> None:
    """When any wait times out, gloo closes all connections of its context. So wait for what nobody sends."""
    backend = _optional(lambda: _backend(group, "cpu")) or group
    nothing = sys.modules["torch"].empty(1, device="cpu")
    # There is a context for each network interface, and the tag chooses among them.
    for tag in range(_UNUSED_TAG, _UNUSED_TAG + os.environ.get("GLOO_SOCKET_IFNAME", "").count(",") + 1):
        try:
            backend.recv([nothing], (group.rank() + 1) % group.size(), tag).wait(timedelta(milliseconds=1))
        except RuntimeError:
            continue


def set_store_timeout(group: Any, timeout: Any) -> None:
    _optional(lambda: _table("pg_map")[group][1].set_timeout(timeout))


def _dump(backend: str, entries: bool, only_active: bool) -> bytes:
    dump = _optional(lambda: getattr(sys.modules["torch"]._C._distributed_c10d, _RECORDERS[backend]))
    return (dump and _optional(lambda: dump(entries, only_active))) or b"{}"


def recorder_status(backend: str) -> list[tuple[int, int]]:
    """The last number enqueued and the last completed, for each group in the flight recorder. This is cheap."""
    statuses = json.loads(_dump(backend, False, True)).get("pg_status") or {}
    return [
        (int(status.get("last_enqueued_collective", -1)), int(status.get("last_completed_collective", -1)))
        for status in statuses.values()
    ]


def unfinished_entries(backend: str) -> list[dict[str, Any]]:
    # gloo's entries stay "scheduled" for good, and NCCL's are retired only when its watchdog comes round.
    entries = parse_entries(_dump(backend, True, True), containing=b'"retired":false')
    return [entry for entry in entries if not entry.get("retired") and entry.get("state") != "completed"]


def latest_entries(backend: str, count: int) -> list[dict[str, Any]]:
    return parse_entries(_dump(backend, True, False), last=count)


def parse_entries(dump: bytes, containing: bytes = b"", last: int = 0) -> list[dict[str, Any]]:
    """Entry by entry where the layout allows: decoding a whole megabyte would keep the GIL from the script."""
    pieces = dump.split(_ENTRY_START)[1:]
    if not pieces:
        return list(json.loads(dump).get("entries") or [])[-last:]
    return [_decoder.raw_decode((_ENTRY_START + piece).decode())[0] for piece in pieces[-last:] if containing in piece]
