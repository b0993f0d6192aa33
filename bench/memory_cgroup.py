"""A memory cgroup of our own, below this process's, to hold a service to a real limit."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path


class MemoryCgroup:
    """Raises OSError where none can be made. `close` removes it once its processes have ended."""

    def __init__(self, limit: int) -> None:
        entries = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
        paths = {controller: path for _, controllers, path in entries for controller in controllers.split(",")}
        self._v1 = "memory" in paths
        parent = f"/sys/fs/cgroup/memory{paths['memory']}" if self._v1 else f"/sys/fs/cgroup{paths.get('', '/none')}"
        if not Path(parent, "cgroup.procs").exists():
            raise FileNotFoundError(f"{parent} is not a cgroup")
        self._folder = Path(parent, f"fbankd-{os.getpid()}")
        self._folder.mkdir()
        try:
            (self._folder / ("memory.limit_in_bytes" if self._v1 else "memory.max")).write_text(str(limit))
        except OSError:
            self._folder.rmdir()
            raise
        with contextlib.suppress(OSError):  # absent without swap
            (self._folder / ("memory.swappiness" if self._v1 else "memory.swap.max")).write_text("0")

    @property
    def prefix(self) -> list[str]:
        """Put before a command, this runs it inside."""
        return ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(self._folder / "cgroup.procs")]

    def pids(self) -> set[int]:
        return set(map(int, (self._folder / "cgroup.procs").read_text().split()))

    def oom_kills(self) -> int:
        lines = (self._folder / ("memory.oom_control" if self._v1 else "memory.events")).read_text().splitlines()
        return int(dict(map(str.split, lines))["oom_kill"])

    def close(self) -> None:
        deadline = time.monotonic() + 10
        while self.pids() and time.monotonic() < deadline:
            time.sleep(0.05)
        self._folder.rmdir()
