"""Samples to log-mel in one pass, `LANES` frames at a time with a frame in each lane.

Every frame takes the same instructions whichever lane or call it falls in, which makes the output bit-identical
however a recording is cut up. Numba's cache watches only this file: touch it after editing `vector.py` or `fft.py`.
"""

from __future__ import annotations

import numpy as np

from fbankd_core.engines.simd.fft import Array, Vector, spectrum
from fbankd_core.engines.simd.jit import entry, step
from fbankd_core.engines.simd.plan import Plan
from fbankd_core.engines.simd.vector import (
    LANES,
    float32_rows_to_lanes,
    index_at,
    int16_rows_to_lanes,
    lanes_to_rows,
    load,
    log,
    maximum,
    noise,
    splat,
    splat_at,
    store,
)
from fbankd_core.filters import LOG_FLOOR


@step
def _vectors(count: int) -> Array:
    """Scratch for `count` vectors, starting on a cache line."""
    raw = np.empty(count * LANES + 16, np.float32)
    return raw[(64 - np.int64(raw.ctypes.data) % 64) % 64 // 4 :]


@step
def _copy_mirrored(source: Array, sample_bytes: int, start: int, count: int, edges: Array, at: int) -> None:
    size = len(source) // sample_bytes
    for offset in range(count):
        index = start + offset
        while not 0 <= index < size:
            index = -index - 1 if index < 0 else 2 * size - 1 - index
        for byte in range(sample_bytes):
            edges[at + offset * sample_bytes + byte] = source[index * sample_bytes + byte]


@step
def _add_noise(work: Array, count: int, keys: Vector, amount: float) -> None:
    for position in range(count):
        store(work, position, load(work, position) + noise(keys, position) * splat(amount))


@step
def _mean(work: Array, count: int) -> Vector:
    a = b = c = d = splat(0)  # four sums, so that no addition waits for the one before
    for quad in range(count // 4):
        a, b = a + load(work, 4 * quad), b + load(work, 4 * quad + 1)
        c, d = c + load(work, 4 * quad + 2), d + load(work, 4 * quad + 3)
    for position in range(count // 4 * 4, count):
        a = a + load(work, position)
    return ((a + b) + (c + d)) * splat(1 / count)


@step
def _energy(work: Array, count: int, mean: Vector) -> Vector:
    total = splat(0)
    for position in range(count):
        value = load(work, position) - mean
        total = total + value * value
    return total


@step
def _shape(work: Array, window: Array, size: int, mean: Vector, preemphasis: float) -> None:
    """Remove the mean, pre-emphasise, apply the window and pad."""
    previous = load(work, 0) - mean
    for position in range(len(window)):
        value = load(work, position) - mean
        store(work, position, (value - splat(preemphasis) * previous) * splat_at(window, position))
        previous = value
    for position in range(len(window), size):
        store(work, position, splat(0))


@step
def _filter(work: Array, edges: Array, slots: Array, weights: Array, columns: Array, first: int) -> Vector:
    """Apply the mel filters. Returns the sum of their outputs."""
    everything = splat(0)
    for mel in range(len(edges) - 1):
        total = splat(0)
        for term in range(index_at(edges, mel), index_at(edges, mel + 1)):
            total = total + load(work, index_at(slots, term)) * splat_at(weights, term)
        store(columns, first + mel, total)
        everything = everything + total
    return everything


@entry
def compute(plan: Plan, source: Array, sample_bytes: int, start: int, scale: float, keys: Array, out: Array) -> bool:
    """Fill the rows of `out` from the bytes of int16 or float32 samples. Returns whether all was finite.

    `keys` holds a dither key per frame, padded to whole vectors, and is read only if there is dither.
    """
    frames, dim, width = len(out), plan.dim, len(plan.window)
    padded_width = (width + LANES - 1) // LANES * LANES
    work, spare = _vectors(max(plan.fft_size, padded_width)), _vectors(plan.fft_size)
    columns = _vectors(max(dim, LANES))
    # Vector code reaches these two by address. They outlive that use because each turn of the loop names them.
    edges = np.empty(LANES * padded_width * sample_bytes, np.uint8)  # frames that need mirroring
    discard = np.empty(dim, np.float32)  # where spare lanes write
    addresses = np.empty(LANES, np.int64)
    last_inner_start = len(source) // sample_bytes - padded_width
    # The scale is a power of two, so it can wait for the window without changing a bit.
    window = np.empty(width, np.float32)
    for position in range(width):
        window[position] = plan.window[position] * scale
    poison = splat(0)  # stays 0 unless something is infinite or NaN

    for group in range((frames + LANES - 1) // LANES):
        first = group * LANES
        count = min(LANES, frames - first)
        for lane in range(count):
            begin = start + (first + lane) * plan.shift
            if 0 <= begin <= last_inner_start:
                addresses[lane] = np.int64(source.ctypes.data) + begin * sample_bytes
            else:
                _copy_mirrored(source, sample_bytes, begin, width, edges, lane * padded_width * sample_bytes)
                addresses[lane] = np.int64(edges.ctypes.data) + lane * padded_width * sample_bytes
        for lane in range(count, LANES):  # spare lanes repeat the last frame
            addresses[lane] = addresses[count - 1]
        for block in range(padded_width // LANES):
            if sample_bytes == 2:
                int16_rows_to_lanes(addresses, block * LANES, work)
            else:
                float32_rows_to_lanes(addresses, block * LANES, work)

        if plan.dither:
            _add_noise(work, width, load(keys, group), plan.dither / scale)
        mean = _mean(work, width) if plan.remove_dc_offset else splat(0)
        energy = splat(0)
        if plan.energy_column >= 0 and plan.raw_energy:
            energy = _energy(work, width, mean) * splat(scale * scale)
        _shape(work, window, plan.fft_size, mean, plan.preemphasis)
        if plan.energy_column >= 0 and not plan.raw_energy:
            energy = _energy(work, width, splat(0))

        spectrum(work, plan.fft_size, plan.radices, plan.roots, plan.slots, plan.use_power, spare)
        total = _filter(work, plan.mel_edges, plan.mel_slots, plan.mel_weights, columns, plan.mel_column)
        poison = poison + (total + energy) * splat(0)
        if plan.use_log:
            for column in range(plan.mel_column, plan.mel_column + len(plan.mel_edges) - 1):
                store(columns, column, log(maximum(load(columns, column), splat(LOG_FLOOR))))
        if plan.energy_column >= 0:
            store(columns, plan.energy_column, log(maximum(energy, splat(plan.energy_floor))))

        if dim < LANES:
            for lane in range(count):
                for column in range(dim):
                    out[first + lane, column] = columns[column * LANES + lane]
            continue
        for lane in range(count):
            addresses[lane] = np.int64(out.ctypes.data) + (first + lane) * dim * 4
        for lane in range(count, LANES):
            addresses[lane] = np.int64(discard.ctypes.data)
        for block in range((dim + LANES - 1) // LANES):
            lanes_to_rows(columns, min(block * LANES, dim - LANES), addresses)  # the last block overlaps

    store(columns, 0, poison)
    finite = True
    for lane in range(LANES):
        finite &= columns[lane] == 0
    return finite
