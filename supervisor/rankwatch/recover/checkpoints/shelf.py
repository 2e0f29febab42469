"""Putting kept copies back, and moving bad checkpoints aside. Nothing is deleted but a file that was cut short.

Several nodes may do the same at once, so each step either is atomic or does nothing the second time.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import sys
import time
from collections.abc import Iterable

from rankwatch.probe import keep
from rankwatch.recover.checkpoints import names
from rankwatch.recover.checkpoints.contents import CUT_SHORT, find_damage
from rankwatch.recover.checkpoints.record import Checkpoint, Signature

_MOST_SIBLINGS = 256
_POINTERS = re.compile(r"latest|last_checkpoint(\.rank_\d+)?|latest_checkpointed_iteration\.txt|checkpoint")


class Shelf:
    def __init__(self, preferred: str | None = None) -> None:
        self.preferred = preferred  # where the probe keeps its copies, if it is on the checkpoint's file system

    def locate(self, path: str, signature: Signature) -> str | None:
        """Where the bytes are that `path` held when it had this signature."""
        now = keep.signature_of(path)
        if now == signature:
            return path
        for place in self._places(path):
            kept = os.path.join(place, keep.kept_name(path, signature))
            if (keep.signature_of(kept) or [])[:1] == signature[:1]:
                return kept
        # Some network file systems number their inodes anew on each mount.
        return path if now and now[:2] == signature[:2] else None

    def find_new_name(self, unit: str, member: str, signature: Signature) -> str | None:
        """If `unit`, which is or holds `member`, was renamed by another program or a rank that died before it told."""
        if not self.locate(member, signature):
            with contextlib.suppress(OSError), os.scandir(os.path.dirname(unit)) as entries:
                for entry in itertools.islice(entries, _MOST_SIBLINGS):
                    if not entry.is_symlink() and keep.signature_of(entry.path + member[len(unit) :]) == signature:
                        return entry.path
        return None

    def kept_versions(self, path: str) -> list[Signature]:
        """The signatures under which `path` has been kept, newest first."""
        prefix, found = keep.kept_prefix(path), []
        for place in self._places(path):
            with contextlib.suppress(OSError, ValueError):
                kept = [name[len(prefix) :] for name in os.listdir(place) if name.startswith(prefix)]
                found += [[int(number, 16) for number in name.split("-")] for name in kept]
        return sorted((entry for entry in found if len(entry) == 3), key=lambda entry: -entry[1])

    def restore(self, checkpoint: Checkpoint) -> list[str] | None:
        """Put back what a later save overwrote or deleted, if anything. Returns where what stood there went."""
        displaced, restored = [], False
        stamp = stamp_of(time.time())
        for files in (checkpoint.members, checkpoint.companions):
            for path, signature in list(files.items()):
                kept = self.locate(path, signature)
                if kept is None or kept == path:
                    continue
                real = os.path.realpath(path)
                os.makedirs(os.path.dirname(real), exist_ok=True)
                if (keep.signature_of(real) or [0])[0] and find_damage(real) != CUT_SHORT:
                    aside = _destination(checkpoint.folder or path, "skipped", stamp, path)
                    with contextlib.suppress(FileExistsError, FileNotFoundError):
                        if keep.signature_of(kept):  # or another node has just put it back
                            (keep.copy if os.stat(real).st_nlink > 1 else keep.rename)(real, aside)
                    displaced.append(aside)
                try:
                    keep.put_back(kept, real)
                except FileNotFoundError:
                    if (keep.signature_of(path) or [])[:2] != signature[:2]:  # or another node was first
                        raise
                restored = True
                keep.discard(kept)
                files[path] = keep.signature_of(path) or signature
        return displaced if restored else None

    def set_aside(self, bad: Checkpoint, spared: Iterable[Checkpoint], since: float) -> str | None:
        """Move a bad checkpoint out of the script's sight, and return where to. Files older than `since` stay."""
        needed = {path for good in spared for path in (*good.members, *good.companions)}
        stamp = stamp_of(bad.time)
        if bad.folder and holds_nothing_else(bad) and not any(keep.is_inside(path, bad.folder) for path in needed):
            sources = [bad.folder]
        else:
            unchanged = [path for path, signature in bad.members.items() if self.locate(path, signature) == path]
            sources = [path for path in unchanged if path not in needed and bad.members[path][1] / 1e9 >= since]
        moved = None
        for source in filter(os.path.lexists, sources):
            target = _destination(bad.folder or source, "skipped", stamp, source)
            while os.path.lexists(target):
                target += "+"
            with contextlib.suppress(FileNotFoundError):  # another node was first
                os.rename(source, target)
                moved = target if len(sources) == 1 else os.path.dirname(target)
        return moved

    def point_at(self, good: Checkpoint, bad: Iterable[Checkpoint]) -> None:
        """Make `latest`, `last_checkpoint` and links such as `latest.pth` name `good` in place of a bad one."""
        name = os.path.basename(good.place)
        wrong = {os.path.basename(entry.place) for entry in bad} - {name}
        for pointer in _pointers(good.series_folder):
            is_link = os.path.islink(pointer)
            old = os.readlink(pointer) if is_link else _read_pointer(pointer)
            new = old if old is None else _repointed(pointer, old, name, wrong, good.layout == "deepspeed")
            if new is None or new == old:
                continue
            with contextlib.suppress(OSError):
                os.link(
                    pointer, _destination(pointer, "skipped", stamp_of(time.time()), pointer), follow_symlinks=False
                )
            draft = f"{pointer}.{os.urandom(4).hex()}"
            if is_link:
                os.symlink(new, draft)
            else:
                with open(draft, "w") as file:
                    file.write(new)
            os.replace(draft, pointer)

    def clear_pointers(self, bad: Checkpoint) -> None:
        """With nothing to name in its place, a pointer goes where its checkpoint went."""
        name = os.path.basename(bad.place)
        for pointer in _pointers(bad.series_folder):
            old = os.readlink(pointer) if os.path.islink(pointer) else _read_pointer(pointer)
            if old is not None and os.path.basename(old.strip()) == name:
                with contextlib.suppress(FileNotFoundError):
                    os.rename(pointer, _destination(pointer, "skipped", stamp_of(bad.time), pointer))

    def _places(self, path: str) -> list[str]:
        return ([self.preferred] if self.preferred else []) + keep.hiding_places(path)


def holds_nothing_else(checkpoint: Checkpoint) -> bool:
    """A script can also save its state straight into the folder of its logs, or the one that it runs in."""
    folder = checkpoint.folder or ""
    named_for_it = names.is_step_folder(folder, sys.maxsize) or keep.is_temporary(folder) or folder.endswith(".ckpt")
    return named_for_it and not keep.is_inside(os.getcwd(), folder)


def stamp_of(when: float) -> str:
    return time.strftime("%Y%m%d-%H%M%S", time.gmtime(when)) + f".{int(when % 1 * 1000):03}"


def _destination(unit: str, purpose: str, stamp: str, path: str) -> str:
    """A place for `path`, which is `unit` or lies in it, under its own name and on its own file system."""
    series = os.path.dirname(unit)
    cwd = os.getcwd()
    places = [os.path.join(os.path.dirname(series), keep.FOLDER_NAME), os.path.join(series, keep.FOLDER_NAME)]
    # Beside the series' folder, since scripts list that one; but not outside the folder that the job runs in.
    usable = not keep.is_inside(cwd, series) and keep.can_hide_in(places[0], series)
    place = places[0] if usable and os.access(os.path.dirname(places[0]), os.W_OK) else places[1]
    target = os.path.join(place, purpose, stamp, os.path.relpath(path, os.path.dirname(place)))
    os.makedirs(os.path.dirname(target), exist_ok=True)
    return target


def _pointers(folder: str) -> list[str]:
    try:
        with os.scandir(folder) as entries:
            return [
                entry.path
                for entry in entries
                if entry.is_symlink() or (_POINTERS.fullmatch(entry.name) and entry.is_file())
            ]
    except OSError:
        return []


def _read_pointer(path: str) -> str | None:
    try:
        with open(path) as file:
            text = file.read(4097)
    except (OSError, ValueError):
        return None
    return text if len(text) <= 4096 and "\n" not in text.strip() else None


def _repointed(pointer: str, old: str, name: str, wrong: set[str], insist: bool) -> str | None:
    """With `insist`, a pointer that lags behind is corrected too: it is how that framework is told what to load."""
    current = os.path.basename(old.strip())
    if pointer.endswith("iteration.txt"):  # Megatron-LM's holds a number
        number = names.natural_order(name)
        return str(int(number[-1])) if number and current != str(int(number[-1])) else None
    rank = re.search(r"\.rank_\d+$", pointer)
    if rank:  # one pointer for each rank's file
        name, current = (re.sub(r"\.rank_\d+", mark, text) for mark, text in ((rank[0], name), (".rank_0", current)))
    if current and current not in wrong and not (insist and os.path.basename(pointer) == "latest"):
        return None
    if not current and os.path.basename(pointer) == "last_checkpoint":
        return os.path.join(os.path.dirname(pointer), name)  # mmengine needs the whole path, and fvcore takes it
    return os.path.join(os.path.dirname(old.strip()), name)
