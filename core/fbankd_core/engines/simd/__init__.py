"""The CPU default: one fused Numba kernel, with no torch."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fbankd_core import dither
from fbankd_core.engines.base import Engine, Span, sample_scale
from fbankd_core.engines.simd import kernel
from fbankd_core.engines.simd.plan import plan_for
from fbankd_core.engines.simd.vector import LANES
from fbankd_core.errors import SetupError
from fbankd_core.sizes import MIB

_NO_KEYS = np.empty(0, np.uint32)


class SimdEngine(Engine):
    """Holds no state, and the kernel releases the GIL, so threads may share one."""

    name = "simd"
    tile_frames = 1024
    scratch_bytes = 6 * MIB  # the kernel's arrays at the largest window, and the cached plans

    def __init__(self, device: str = "cpu", device_bytes: int | None = None) -> None:
        if device != "cpu":
            raise SetupError("the simd engine runs on the CPU only; use --device cpu", code="engine_unavailable")

    def compute(self, spans: Sequence[Span]) -> None:
        for span in spans:
            options, run = span.options, span.run
            if span.out.shape != (run.frames, options.dim) or not span.out.flags.c_contiguous:
                raise ValueError("a span's output must be a contiguous (frames, dim) array")
            if not run.frames:
                continue
            keys = dither.frame_keys(span.seed, run.first_frame, run.frames + LANES) if options.dither else _NO_KEYS
            source = run.samples.view(np.uint8)
            source.flags.writeable = False  # one array type for Numba, so one compilation
            scale = sample_scale(options, run.samples)
            span.finite = kernel.compute(
                plan_for(options), source, run.samples.itemsize, run.start, scale, keys, span.out
            )

    def just_compiled(self) -> bool:
        stats = kernel.compute.stats  # type: ignore[attr-defined]
        return bool(stats.cache_misses) and stats.cache_path is not None
