"""Text files as editors and other tools save them."""

from __future__ import annotations

import codecs
import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from fbankd_core.errors import InputError


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """UTF-8, or UTF-16 with a BOM, gzipped or not, whatever the name says. Other bytes survive as surrogates."""
    try:
        with open(path, "rb") as raw:
            file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            wide = file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            yield io.TextIOWrapper(file, "utf-16" if wide else "utf-8-sig", "surrogateescape")
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
        raise InputError(f"{path} is truncated or damaged ({error}); write it again") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def lines(path: Path) -> Iterator[tuple[str, str]]:
    """(file and line number, text) for each line that is neither blank nor a comment."""
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            line = line.lstrip("\ufeff \t").rstrip(" \t\n")  # files joined with cat have a BOM in the middle
            if line and not (line.startswith("#") and not line[1:2].isdigit()):
                yield f"{path}:{number}", line
