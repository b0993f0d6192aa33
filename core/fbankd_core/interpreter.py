"""Starting another Python."""

from __future__ import annotations

import sys


def python_command(statement: str) -> list[str]:
    """A fresh interpreter with our import path. Unlike multiprocessing, it does not run the user's script again."""
    return [sys.executable, "-c", f"import sys; sys.path[:] = {[str(entry) for entry in sys.path]!r}; {statement}"]
