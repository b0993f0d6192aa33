"""Running an engine on waveforms, and the triton engine without a card."""

import importlib.metadata
import importlib.util
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest
from packaging.version import Version

from fbankd_core import engines
from fbankd_core.engines import probe
from fbankd_core.engines.base import Engine
from fbankd_core.features.options import resolve


def need_triton():
    if importlib.util.find_spec("triton") is None:
        pytest.skip("triton is not installed (fbankd's triton extra)")


def need_triton_interpreter():
    need_triton()
    triton, numpy = (Version(importlib.metadata.version(name)) for name in ("triton", "numpy"))
    if triton < Version("3.7") and numpy >= Version("2.4"):
        pytest.skip("before 3.7, Triton's interpreter needs numpy below 2.4; compiled kernels do not")


def fresh_process():
    """Triton reads TRITON_INTERPRET as it is imported, so each of its two modes needs a process of its own."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _interpret(spans, card_blocks):
    os.environ["TRITON_INTERPRET"] = "1"
    from fbankd_core.engines.triton_engine import CARD_BLOCKS

    engine = engines.load("triton", "cpu")
    if card_blocks:
        engine.blocks = CARD_BLOCKS
    engine.compute(spans)
    return spans


class Interpreted(Engine):
    """The triton engine, under Triton's interpreter in `process`."""

    name, tile_frames, scratch_bytes = "triton", 0, 0

    def __init__(self, process, card_blocks=False):
        self.process, self.card_blocks = process, card_blocks

    def compute(self, spans):
        for span, done in zip(spans, self.process.submit(_interpret, spans, self.card_blocks).result(), strict=True):
            span.out[:], span.finite = done.out, done.finite


def compute(engine, waveforms, seed=0, **options):
    spans = [probe.span_of(resolve(options), samples) for samples in waveforms]
    for span in spans:
        span.seed = seed
    engine.compute(spans)
    assert all(span.finite for span in spans)
    return [span.out for span in spans]
