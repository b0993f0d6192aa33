"""The window: memory of the caller's that is page-locked, so that a card copies samples and features where they lie."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fbankd_core.buffers import address_of
from fbankd_core.engines import probe
from fbankd_core.engines.base import Engine
from fbankd_core.errors import SetupError, describe
from fbankd_core.sizes import KIB

PROBE_BYTES = 64 * KIB


class Window:
    def __init__(self, memory: NDArray[np.uint8]) -> None:
        self.address, self.size = memory.ctypes.data, len(memory)
        self.views = {np.dtype(kind): memory.view(kind) for kind in (np.int16, np.float32)}

    def index_of(self, array: NDArray[Any]) -> int | None:
        """Where an int16 or float32 array begins in the view of its type, if all of it lies in the window."""
        if not array.flags.c_contiguous:
            return None
        index, misaligned = divmod(offset := address_of(array) - self.address, array.itemsize)
        return index if 0 <= offset <= self.size - array.nbytes and not misaligned else None


window: Window | None = None  # as locking is a fact about the process, so is this


def open_window(engine: Engine, memory: NDArray[np.uint8], scratch: NDArray[np.uint8]) -> None:
    """Lock `memory` for the rest of the process. Raises SetupError, and leaves staging in use, if that does not work.

    Args:
        engine: One that has run on the card in this thread.
        memory: Whole pages. What they hold is left as it is.
        scratch: `PROBE_BYTES` of `memory` that the probe may overwrite.
    """
    global window
    staged, direct = (probe.span_of(probe.OPTIONS, probe.signal()) for _ in range(2))
    engine.compute([staged])
    direct.run.samples = scratch.view(np.int16)[: len(staged.run.samples)]
    direct.out = scratch.view(np.float32)[-staged.out.size :].reshape(staged.out.shape)
    direct.run.samples[:], direct.out[:] = staged.run.samples, np.nan
    lock_pages(memory.ctypes.data, len(memory))
    window = Window(memory)
    engine.compute([direct])
    if not np.abs(direct.out - staged.out).max() <= probe.MAX_ERROR:
        window = None
        raise SetupError("copies from page-locked memory gave wrong features", code="cannot_lock")


def lock_pages(address: int, size: int) -> None:
    # Through the driver, not the runtime that torch offers: there a failure stays recorded, and torch would raise it
    # at its next launch.
    try:
        register = ctypes.CDLL("libcuda.so.1").cuMemHostRegister_v2
    except (OSError, AttributeError) as error:
        raise SetupError(f"the CUDA driver cannot be called ({describe(error)})", code="cannot_lock") from error
    if status := register(ctypes.c_void_p(address), ctypes.c_size_t(size), ctypes.c_uint(0)):
        raise SetupError(f"the CUDA driver would not page-lock memory (error {status})", code="cannot_lock")
