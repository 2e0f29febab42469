"""The probe's way in: on PYTHONPATH as `sitecustomize`, or run by rankwatch_probe.pth."""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader

_PACKAGE = "_rankwatch_probe"
_HERE = os.path.dirname(os.path.abspath(__file__))


def _start_probe() -> None:
    if _PACKAGE in sys.modules or sys.version_info < (3, 8) or "_RANKWATCH_DIR" not in os.environ:
        return
    folder = os.path.dirname(_HERE)
    package = type(sys)(_PACKAGE)
    package.__path__ = [folder]
    loader = SourceFileLoader(_PACKAGE, os.path.join(folder, "__init__.py"))
    package.__spec__ = ModuleSpec(_PACKAGE, loader, is_package=True)
    package.__spec__.submodule_search_locations = [folder]
    sys.modules[_PACKAGE] = package
    try:
        if "_RANKWATCH_SPARE" in os.environ:  # before another `sitecustomize` can print
            __import__(_PACKAGE + ".warm.streams", fromlist=["divert"]).divert()
        __import__(_PACKAGE + ".entry", fromlist=["start"]).start()
    except Exception as error:
        sys.stderr.write(f"rankwatch: the probe could not start in process {os.getpid()}: {error!r}\n")


def _run_other_sitecustomize() -> None:
    spec = PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        from importlib.util import module_from_spec

        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


def _is_reached_by_path() -> bool:
    spec = PathFinder.find_spec("sitecustomize")
    return spec is not None and os.path.dirname(os.path.abspath(spec.origin or "")) == _HERE


def _wait_as_spare() -> None:
    try:
        sys.modules[_PACKAGE + ".entry"].wait_as_spare()
    except BaseException:
        os._exit(1)  # a spare must never run the program unless it was released


_start_probe()
if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    if _PACKAGE + ".state" in sys.modules:
        vars(sys.modules[_PACKAGE + ".state"])["reached_by_path"] = True
    try:
        _run_other_sitecustomize()
    finally:
        if "_RANKWATCH_SPARE" in os.environ:  # last, when sys.path is complete
            _wait_as_spare()
elif "_RANKWATCH_SPARE" in os.environ and not _is_reached_by_path():
    os._exit(1)
