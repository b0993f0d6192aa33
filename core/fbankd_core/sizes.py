"""Byte counts as people write them."""

from __future__ import annotations

import re

from fbankd_core.errors import OptionError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

_SIZE = re.compile(r"(\d{1,18}(?:\.\d+)?)\s*(?:([kmgt])(ib?|b)?|b)?", re.IGNORECASE)


def parse_size(size: int | str) -> int:
    """Bytes in `512MiB`, `2Gi`, `2G` (all binary, as Docker and Slurm mean them), `2GB` (decimal) or a number."""
    match = _SIZE.fullmatch(str(size).strip())
    if not match or float(match[1]) == 0:
        raise OptionError(f"{size!r} is not a size; write it like 512MiB, 2GiB or 2G")
    number, prefix, suffix = match.groups()
    base = 1000 if (suffix or "").lower() == "b" else 1024
    return int(float(number) * base ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0))


def format_size(size: float) -> str:
    """A size that `parse_size` reads back, rounded up so that it can be quoted as a least sufficient value."""
    unit, name = (MIB, "MiB") if size >= MIB else (KIB, "KiB")
    count = int(-(-size // unit))
    return f"{count // 1024}GiB" if name == "MiB" and count % 1024 == 0 else f"{count}{name}"
