"""The tables that the kernel reads for one set of options."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fbankd_core import dither, filters
from fbankd_core.options import Options


class Plan(NamedTuple):
    shift: int
    fft_size: int
    dim: int
    mel_column: int
    energy_column: int  # -1 for none
    raw_energy: bool
    remove_dc_offset: bool
    use_power: bool
    use_log: bool
    dither: float
    preemphasis: float
    energy_floor: float
    window: NDArray[np.float32]
    radices: NDArray[np.int64]
    roots: NDArray[np.float32]
    slots: NDArray[np.int64]
    mel_edges: NDArray[np.int64]
    mel_slots: NDArray[np.int64]
    mel_weights: NDArray[np.float32]


def _radices(size: int) -> list[int]:
    """Factors of `size`, the fours last: a last stage of radix 4 has no multiplications."""
    fours, others, factor = [], [], 2
    while size % 4 == 0:
        fours.append(4)
        size //= 4
    while size > 1:
        if size % factor:
            factor += 1
        else:
            others.append(factor)
            size //= factor
    return others + fours


def _slots(size: int, radices: list[int]) -> NDArray[np.int64]:
    """Where the FFT leaves the real part of each bin: the bin's digits, reversed."""
    digits, slots = np.arange(size // 2, dtype=np.int64), np.zeros(size // 2, np.int64)
    for radix in radices:
        size //= radix
        slots += digits % radix * size
        digits //= radix
    return slots


@lru_cache(maxsize=8)
def plan_for(options: Options) -> Plan:
    size, bank = options.fft_size, filters.mel_bank(options)
    radices = _radices(size // 2)
    slots = _slots(size, radices)
    energy_first = options.use_energy and not options.htk_compat
    return Plan(
        shift=options.shift,
        fft_size=size,
        dim=options.dim,
        mel_column=int(energy_first),
        energy_column=0 if energy_first else options.num_mel_bins if options.use_energy else -1,
        raw_energy=options.raw_energy,
        remove_dc_offset=options.remove_dc_offset,
        use_power=options.use_power,
        use_log=options.use_log_fbank,
        dither=options.dither * dither.UNIT,
        preemphasis=options.preemphasis_coefficient,
        energy_floor=max(options.energy_floor, filters.LOG_FLOOR),
        window=filters.window(options),
        radices=np.array(radices, np.int64),
        roots=np.exp(-2j * np.pi / size * np.arange(size)).astype(np.complex64).view(np.float32),
        slots=slots,
        mel_edges=bank.edges.astype(np.int64),
        mel_slots=slots[bank.bins],
        mel_weights=bank.weights / np.float32(4 if options.use_power else 2),  # the FFT leaves twice the spectrum
    )
