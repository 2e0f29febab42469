"""What a stack says: where the user's code is, and what the process was doing."""

from __future__ import annotations

import re
from collections.abc import Sequence

from rankwatch.model import Frame

_NOT_THE_USERS = re.compile(
    r"(?:^|/)(?:site|dist)-packages/|/lib(?:64)?/python\d|/Lib/|^<|(?:^|/)rankwatch/probe/|\.pyx$"
    r"|/bin/(?:torchrun|accelerate|deepspeed)$|/torchinductor_[^/]*/|(?:^|/)sitecustomize\.py$"
    r"|(?:^|/)torch/(?:_\w+|nn|distributed|autograd|utils|optim|cuda|amp|multiprocessing|serialization)(?:/|\.py)"
)

# Each is searched in "file:function" of every frame.
_TRAITS = {
    "loader": r"utils/data/_?utils/(?:worker|fetch|collate)\.py|webdataset/(?:tariterators|autodecode)\.py",
    "handoff": r"multiprocessing/(?:reductions|resource_sharer)\.py|multiprocessing/queues\.py:_?feed",
    "load": r"torch/serialization\.py:_*(?:legacy_)?load|distributed/checkpoint/.*(?:load|read)"
    r"|:_*(?:\w{0,20}_)?(?:load|resume|restore)\w{0,20}(?:checkpoint|ckpt|state)|safetensors/\w+\.py:load",
    "shared": r"multiprocessing/(?:synchronize|shared_memory|heap)\.py|:_?share_f[di]|:_?new_shared",
    "objects": r"distributed_c10d\.py:\w{1,20}_object",
    "meeting": r":init_process_group|distributed/rendezvous\.py|:_?rendezvous$|:next_rendezvous|:create_backend"
    r"|:_?store_based_barrier|:_?create_tcp_store",
    "running": r":num_nodes_waiting|:_?exit_barrier|:_?keep_alive",
    "launcher": r"distributed/(?:run|launch)\.py|distributed/launcher/api\.py|accelerate/commands/"
    r"|deepspeed/launcher/",
    "cleanup": r":_run_finalizers$|:__del__$|:_exitfunc$|logging/_*init_*\.py:emit"
    r"|multiprocessing/resource_tracker\.py:main",
    "sending": r"multiprocessing/(?:resource_sharer\.py:_?serve|queues\.py:_?feed)",
    "thread": r"threading\.py:_?bootstrap",
}
_TRACKER = re.compile(r"-packages/(?:wandb|mlflow|tensorboardX?|comet_ml|neptune)/(?!.*agent)")
_ENTRY_FUNCTIONS = ("<module>", "", "_run_module_as_main", "_wrap")


def is_users(frame: Frame) -> bool:
    return not _NOT_THE_USERS.search(frame.file.replace("\\", "/"))


def user_frame(frames: Sequence[Frame]) -> Frame | None:
    """The deepest frame in the user's own code, of frames listed outermost first."""
    return next(filter(is_users, reversed(frames)), None)


def traits_of(frames: Sequence[Frame]) -> frozenset[str]:
    places = "\n".join(f"{frame.file}:{frame.function}" for frame in frames).replace("\\", "/")
    traits = {trait for trait, pattern in _TRAITS.items() if re.search(pattern, places, re.MULTILINE)}
    if any(frame.function == "run_script_path" for frame in frames):
        traits.discard("launcher")  # with --run-path the script runs below a frame of torchrun's
    # A traceback starts at the frame that caught it, so one that starts at the entry point was most likely not caught.
    if frames and frames[0].function in _ENTRY_FUNCTIONS:
        traits.add("uncaught")
    elif frames and _TRACKER.search(frames[0].file):
        traits.add("tracker")  # an experiment tracker caught it
    own = user_frame(frames)
    if own and any(frame.function == "<module>" for frame in frames[len(frames) - frames[::-1].index(own) :]):
        traits.add("importing")  # a library failed while the script imported it
    return frozenset(traits)
