"""Lays spans out in a tile: which copies move it, and where each frame starts. No torch, and no work on samples."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fbankd_core.engines.base import Span
from fbankd_core.engines.locking import Window
from fbankd_core.features import dither
from fbankd_core.features.framing import Framing, Run

MOST_GAP = 256  # samples between two recordings that are copied along with them, to save a call

Piece = tuple[Span, Run]  # a span, and those of its frames that are in the tile


@dataclass(slots=True)
class Copy:
    """`host[start:stop]`, to or from the device's buffer at `at`."""

    host: NDArray[Any]
    start: int
    stop: int
    at: int

    @property
    def end(self) -> int:
        return self.at + self.stop - self.start


def fill_tiles(spans: Sequence[Span], rows: int) -> Iterator[list[Piece]]:
    pieces: list[Piece] = []
    room = rows
    for span in spans:
        done = 0
        while frames := min(room, span.run.frames - done):
            pieces.append((span, part_of(span.run, span.recipe.framing, done, frames)))
            done, room = done + frames, room - frames
            if not room:
                yield pieces
                pieces, room = [], rows
    if pieces:
        yield pieces


def part_of(run: Run, framing: Framing, first: int, frames: int) -> Run:
    """Some of a run's frames, with only the samples that they read, themselves or through the mirror at an end."""
    start, size = run.start + first * framing.shift, len(run.samples)
    stop = start + framing.extent(frames)
    if frames == run.frames and start <= 0 and stop >= size:
        return run
    low, high = max(0, min(start, 2 * size - stop)), min(size, max(stop, -start))
    return Run(run.samples[low:high], start - low, run.first_frame + first, frames)


def rows_of(piece: Piece) -> NDArray[np.float32]:
    span, part = piece
    if part is span.run:
        return span.out
    first = part.first_frame - span.run.first_frame
    return span.out[first : first + part.frames]


def plan_uploads(pieces: list[Piece], window: Window | None, staging: NDArray[Any]) -> tuple[list[Copy], list[int]]:
    """The copies, and where they put each piece's samples. Samples outside the window are put in `staging` first."""
    copies: list[Copy] = []
    bases, staged = [], 0
    for _, part in pieces:
        size = len(part.samples)
        if window and (start := window.index_of(part.samples)) is not None:
            host = window.views[part.samples.dtype]
        else:
            host, start, staged = staging, staged, staged + size
            staging[start:staged] = part.samples
        bases.append(_include(copies, host, start, size))
    return copies, bases


def plan_downloads(
    pieces: list[Piece], window: Window | None, staging: NDArray[np.float32]
) -> tuple[list[Copy], list[tuple[NDArray[np.float32], NDArray[np.float32]]]]:
    """The copies, and a (target, source) for the rows that they leave in `staging` since they go outside the window."""
    copies: list[Copy] = []
    left, staged = [], 0
    for piece in pieces:
        rows = rows_of(piece)
        if window and (start := window.index_of(rows)) is not None:
            host = window.views[rows.dtype]
        else:
            host, start, staged = staging, staged, staged + rows.size
            left.append((rows, staging[start:staged].reshape(rows.shape)))
        # Unlike an upload, this must not cover a gap, which may belong to another request.
        if copies and copies[-1].host is host and copies[-1].stop == start:
            copies[-1].stop += rows.size
        else:
            copies.append(Copy(host, start, start + rows.size, copies[-1].end if copies else 0))
    return copies, left


def _include(copies: list[Copy], host: NDArray[Any], start: int, size: int) -> int:
    """Lengthen the last copy or add one, and return where `host[start]` arrives."""
    if copies and (last := copies[-1]).host is host and last.start <= start <= last.stop + MOST_GAP:
        last.stop = max(last.stop, start + size)
        return last.at + start - last.start
    copies.append(Copy(host, start, start + size, copies[-1].end if copies else 0))
    return copies[-1].at


def write_index(pieces: list[Piece], bases: list[int], uploaded: int, rows: int, index: NDArray[np.int64]) -> int:
    """Fill `index` with each row's start, each row's dither key, and four numbers for each edge. Returns the edges.

    An edge is a frame that reaches past an end of its recording. The device writes it out whole after the `uploaded`
    samples. The edges' numbers follow one another by kind, in the order of `transfer.mirror`'s arguments.
    """
    recipe = pieces[0][0].recipe
    shift, window_size = recipe.framing.shift, recipe.framing.window_size
    steps, edges, row = _multiples(shift, rows), list[tuple[int, int, int, int]](), 0
    for (span, part), base in zip(pieces, bases, strict=True):
        start, frames, size = part.start, part.frames, len(part.samples)
        np.add(steps[:frames], base + start, index[row : row + frames])
        if recipe.dither:
            index[rows + row : rows + row + frames] = dither.frame_keys(span.seed, part.first_frame, frames)
        first_inside = min(frames, max(0, -(start // shift)))
        first_beyond = max(first_inside, (size - window_size - start) // shift + 1)
        for frame in (*range(first_inside), *range(first_beyond, frames)):
            index[row + frame] = uploaded + len(edges) * window_size
            edges.append((start + frame * shift, 2 * size, base, base + 2 * size - 1))
        row += frames
    index[row:rows] = 0
    index[2 * rows : 2 * rows + 4 * len(edges)] = sum(zip(*edges, strict=True), ())
    return len(edges)


@lru_cache(maxsize=16)
def _multiples(step: int, count: int) -> NDArray[np.int64]:
    return np.arange(0, step * count, step, dtype=np.int64)
