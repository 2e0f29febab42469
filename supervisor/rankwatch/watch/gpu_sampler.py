"""Read the GPUs on a thread of their own, so that a call that never returns costs only these readings."""

from __future__ import annotations

import threading
import time
from collections import deque
from dataclasses import dataclass

from rankwatch.diagnose.gpu_devices import Gpu
from rankwatch.diagnose.gpu_faults import GpuFault, faults_between, xid_fault
from rankwatch.watch.nvml import Nvml, NvmlUnavailable

_INTERVAL, _LONGEST_INTERVAL = 2.0, 10.0
_CORE_SHARE = 0.0007


@dataclass(frozen=True)
class GpuReading:
    at: float  # when it was begun
    gpus: list[Gpu]
    unsupported: list[str]


class GpuSampler:
    def __init__(self) -> None:
        self.latest: GpuReading | None = None
        self.faults: deque[GpuFault] = deque(maxlen=256)  # for the main thread to take away
        self.problem: str | None = None  # why there will be no more readings
        self.reading_since: float | None = None
        self._wake = threading.Event()
        self._changed = threading.Condition()
        self._stopped = False

    def start(self) -> None:
        self.reading_since = time.monotonic()
        threading.Thread(target=self._run, name="nvml", daemon=True).start()

    def stop(self) -> None:
        self._stopped = True
        self._wake.set()

    def read_now(self, timeout: float) -> None:
        """Wait for a reading that is begun after this call, but no longer than `timeout`."""
        asked = time.monotonic()
        self._wake.set()
        with self._changed:
            self._changed.wait_for(lambda: self.problem or (self.latest and self.latest.at >= asked), timeout)

    def _run(self) -> None:
        try:
            nvml = Nvml()
            nvml.listen_for_xids()
            while not self._stopped:
                began = time.thread_time()
                self._read(nvml)
                self._wake.wait(min(_LONGEST_INTERVAL, max(_INTERVAL, (time.thread_time() - began) / _CORE_SHARE)))
                self._wake.clear()
            nvml.close()
        except Exception as error:
            with self._changed:
                self.problem = str(error) if isinstance(error, NvmlUnavailable) else f"NVML failed: {error!r}"
                self.reading_since = None
                self._changed.notify_all()

    def _read(self, nvml: Nvml) -> None:
        self.reading_since = at = time.monotonic()
        # Xids first: once a GPU has failed, reading it may block.
        self.faults.extend(filter(None, (xid_fault(index, xid, at) for index, xid in nvml.new_xids())))
        gpus = nvml.read()
        if self.latest is not None:
            self.faults.extend(faults_between(self.latest.gpus, gpus, at))
        with self._changed:
            self.latest = GpuReading(at, gpus, sorted(nvml.unsupported))
            self.reading_since = None
            self._changed.notify_all()
