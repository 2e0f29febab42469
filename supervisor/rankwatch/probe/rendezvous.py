"""Shorten the launcher's rendezvous after a restart.

c10d's sleeps up to 0.3 s to spread the nodes' arrivals and then polls once a second, which is most of a warm restart.
"""

from __future__ import annotations

from . import hooks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

_QUICK_POLLS = 50
_QUICK_POLL = 0.04


def install() -> None:
    hooks.when_imported("torch.distributed.elastic.rendezvous.dynamic_rendezvous", _hurry)


def _hurry(rendezvous: Any) -> None:
    polls = iter(range(_QUICK_POLLS))

    def make_wrapper(delay: Callable[..., None]) -> Callable[..., None]:
        def wrapper(seconds: Any) -> None:
            if not isinstance(seconds, tuple):
                delay(seconds if next(polls, None) is None else min(seconds, _QUICK_POLL))

        return wrapper

    hooks.wrap(rendezvous, "_delay", make_wrapper)
