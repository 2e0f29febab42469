"""Report each save as it begins and ends. The supervisor works out which files make up a checkpoint."""

from __future__ import annotations

import _thread
import os
import sys
import time
import weakref
from collections import deque

from . import dynamo, hooks, keep, link, loads, protect, state

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any, Callable

# The training call in progress, as a framework's name and the call's number in the script.
training_call: list[Any] | None = None

_active: list[Save] = []
_open_files: list[tuple[Save, Any]] = []
# Other files lately opened for writing, with the moment: a checkpoint's notes may come before its tensors.
_written: deque[tuple[str, int]] = deque(maxlen=16)
# The moment at which `torch.save` filled a buffer that has not reached a file yet.
_buffered_at: int | None = None
# The moment of the last save, until training goes on.
_saved_at: int | None = None
# For a thread that saves while training goes on: its moment, when it was last busy, and the series it wrote.
_background: dict[int, tuple[int, float, set[str]]] = {}


class Save:
    """One file being written, or a framework's call that writes a whole checkpoint."""

    def __init__(
        self, path: str, framework: str | None = None, companion: bool = False, opened: bool = False, **facts: Any
    ) -> None:
        global _saved_at
        self.path, self.framework, self.companion = path, framework, companion
        self.thread = _thread.get_ident()
        outer = _enclosing(path)
        background = outer.background if outer else _in_background()
        self.background: bool = background
        self.moment: int = outer.moment if outer else _background_moment(path) if background else protect.moment()
        if not companion:
            loads.before_save()
            _saved_at, state.after_step = self.moment, _report_training_on
        if not (framework or opened) and (companion or outer or protect.is_checkpoint_file(path)):
            protect.before_overwrite(path)
        elif not (framework or opened):
            protect.spare_preserved(path)
        handled = sys.exc_info()[1]
        if isinstance(handled, Exception) and not isinstance(handled, (StopIteration, OSError)):
            facts["handling"] = type(handled).__name__
        _active.append(self)
        if not companion:
            self._emit("begin", background=background, call=training_call, **facts)

    def end(self, error: BaseException | None = None) -> None:
        if self.framework:
            end_closed_files()
        if self not in _active:
            return
        _active.remove(self)
        if self.thread in _background:
            moment, _, series = _background[self.thread]
            _background[self.thread] = (moment, time.monotonic(), series)
        if self.companion:
            self._emit("companion", signature=keep.signature_of(self.path))
            return
        state.saves += 1
        if error is None:
            _report_earlier_companions(self)
            protect.remember(self.path)
        elif not self.framework:
            protect.save_failed(self.path)
        self._emit("end", signature=keep.signature_of(self.path), error=error and type(error).__name__)

    def _emit(self, op: str, **fields: Any) -> None:
        common = {"path": self.path, "framework": self.framework, "moment": self.moment, "steps": state.steps}
        link.emit("save_sample", op=op, **common, **fields)


def install() -> None:
    from . import files, frameworks

    torch = sys.modules["torch"]
    watch(torch.serialization, "save", _torch_save_target)
    torch.save = torch.serialization.save  # type: ignore[attr-defined]
    files.install()
    loads.install(torch)
    frameworks.install()
    hooks.when_imported("safetensors.torch", _watch_safetensors)
    state.pulse_readers.append(_add_to_pulse)
    state.requests["keep_in"] = protect.set_place
    os.register_at_fork(after_in_child=_forget_in_child)


def watch(owner: Any, name: str, describe: Callable[..., dict[str, Any] | None]) -> None:
    """Treat calls of a function as saves. `describe` gets its arguments, and returns those of `Save` or None."""

    def begin(args: Any, kwargs: Any) -> Save | None:
        if state.role == "worker":
            return None
        end_closed_files()
        try:
            facts = describe(*args, **kwargs)
        except TypeError:
            return None  # the function itself will say what is wrong with its arguments
        return Save(**facts) if facts and facts["path"] else None

    def make_wrapper(original: Callable[..., Any]) -> Callable[..., Any]:
        @dynamo.untraced
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            save = hooks.attempt(begin, args, kwargs)
            try:
                result = original(*args, **kwargs)
            except BaseException as error:
                if save is not None:
                    hooks.attempt(save.end, error)
                hooks.hide_own_frame(error)
                raise
            if save is not None:
                hooks.attempt(save.end)
            return result

        return wrapper

    hooks.wrap(owner, name, make_wrapper)


def before_open(file: Any, mode: str) -> Save | None:
    """A file is about to be opened for writing. Returns the save that this begins, if any."""
    global _buffered_at
    path = loads.path_of(file)
    if path is None or any(save.path == path and _is_own_call(save) for save in _active):
        return None
    end_closed_files()
    if "b" in mode and (_buffered_at == protect.moment() or protect.is_checkpoint_file(path)):
        if keep.holds_tensors(path) or keep.is_temporary(path):
            _buffered_at = None
        return Save(path)
    if _enclosing(path):
        return Save(path, companion=not keep.holds_tensors(path))
    if protect.is_new_companion(path):
        return Save(path, companion=True)
    if keep.holds_tensors(path):
        protect.spare_preserved(path)
    _written.append((path, protect.moment()))
    return None


def end_when_closed(save: Save, file: Any) -> None:
    # Replacing the file's `close` would tie it into a cycle, and a script may count on it closing when dropped.
    _open_files.append((save, weakref.ref(file)))


def end_closed_files() -> None:
    for entry in list(_open_files):
        save, file = entry[0], entry[1]()
        if file is None or file.closed:
            try:
                _open_files.remove(entry)
            except ValueError:
                continue  # another thread was first
            save.end()


def note_new_name(old: Any, new: Any, is_link: bool) -> None:
    source, target = loads.path_of(old), loads.path_of(new)
    if source is None or target is None or state.role == "worker":
        return
    end_closed_files()
    if protect.is_known(source) or protect.is_checkpoint_file(target) or _enclosing(target):
        protect.remember(target)
    elif not protect.is_known(os.path.dirname(target)) or _saved_at != protect.moment():
        return
    fields = {"path": target, "source": source, "signature": keep.signature_of(target), "moment": protect.moment()}
    link.emit("save_sample", op="linked" if is_link else "moved", **fields)


def _is_own_call(save: Save) -> bool:
    """Whether this thread is inside the call that writes the file, as opposed to having left it open."""
    return save.thread == _thread.get_ident() and not save.framework and all(s is not save for s, _ in _open_files)


def _enclosing(path: str) -> Save | None:
    return next((save for save in _active if save.framework and keep.is_inside(path, save.path)), None)


def _in_background() -> bool:
    threading = sys.modules.get("threading")
    on_main_thread = threading is None or threading.main_thread().ident == _thread.get_ident()
    return state.role != "rank" or not on_main_thread


def _background_moment(path: str) -> int:
    moment, busy_at, series = _background.get(_thread.get_ident(), (0, -1.0, set()))
    if time.monotonic() - busy_at > 1 or keep.pattern_of(path) in series:
        moment, series = protect.moment(), set()
    if len(_background) > 64:
        _background.clear()
    _background[_thread.get_ident()] = (moment, time.monotonic(), series | {keep.pattern_of(path)})
    return moment


def _report_earlier_companions(save: Save) -> None:
    for entry in list(_written):
        path, moment = entry
        if moment == save.moment and os.path.dirname(path) in (save.path, os.path.dirname(save.path)):
            _written.remove(entry)
            link.emit("save_sample", op="companion", path=path, moment=moment, signature=keep.signature_of(path))


def _torch_save_target(obj: Any, f: Any, *args: Any, **kwargs: Any) -> dict[str, Any] | None:
    global _buffered_at
    if isinstance(obj, dict):
        loads.check_counters(obj)
    path = loads.path_of(f)
    if path is not None:
        return {"path": path}
    path = loads.path_of(getattr(f, "name", None))
    if path is None:
        # Tensors are also pickled this way, to be sent to another process.
        if isinstance(obj, dict) and not any(save.framework for save in _active):
            _buffered_at = protect.moment()
    elif not any(save.path == path and not save.companion for save in _active):
        for entry in [entry for entry in _open_files if entry[0].path == path]:
            _open_files.remove(entry)
            _active.remove(entry[0])
        end_when_closed(Save(path, opened=True), f)
    return None


def _watch_safetensors(module: ModuleType) -> None:
    watch(module, "save_file", lambda tensors, filename, *args, **kwargs: {"path": loads.path_of(filename)})


def _report_training_on() -> None:
    """The step after a save shows that the save was whole. The next pulse could be too late to say so."""
    global _saved_at
    end_closed_files()
    if _saved_at is not None and protect.moment() > _saved_at:
        _saved_at = state.after_step = None
        link.emit("save_sample", op="stepped", moment=protect.moment(), steps=state.steps)


def _add_to_pulse(pulse: dict[str, Any]) -> None:
    _report_training_on()
    loads.check_progress()
    saves = [save for save in _active if not save.companion]
    pulse["saving"] = saves[0].path if saves else None
    if saves:
        frames = sys._current_frames()
        tops = [frames[save.thread].f_code.co_filename for save in saves if save.thread in frames]
        pulse["save_waits"] = bool(tops) and all(top.endswith("distributed_c10d.py") for top in tops)


def _forget_in_child() -> None:
    _active.clear()
    _open_files.clear()
