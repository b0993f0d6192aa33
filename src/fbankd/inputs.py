"""The audio arguments that `fbank` and the client share."""

from __future__ import annotations

import contextlib
import os
from typing import Any

from fbankd_core.audio import files
from fbankd_core.buffers import Buffer, MemoryBuffer
from fbankd_core.options import Options, parse_sample_rate


def is_file(audio: Any) -> bool:
    return isinstance(audio, (str, os.PathLike, bytes, bytearray))


def open_file(audio: Any) -> contextlib.AbstractContextManager[Buffer]:
    if isinstance(audio, (bytes, bytearray)):
        return contextlib.nullcontext(MemoryBuffer(audio))
    return files.open_path(audio)


def parse_rate(sample_rate: Any, options: Options) -> int:
    return options.sample_frequency if sample_rate is None else parse_sample_rate(sample_rate)
