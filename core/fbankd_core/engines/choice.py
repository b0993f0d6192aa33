"""Which engine serves a device, and which stands in for options that it lacks."""

from __future__ import annotations

from collections.abc import Sequence

from fbankd_core import engines
from fbankd_core.engines import probe
from fbankd_core.engines.base import Engine, Span
from fbankd_core.errors import OptionError, SetupError, describe
from fbankd_core.options import Options


class Chain(Engine):
    """Gives each call to the first of its engines that supports the options."""

    def __init__(self, members: list[Engine], notes: list[str]) -> None:
        self.members, self.notes = members, notes
        self.name, self.device, self.tile_frames = members[0].name, members[0].device, members[0].tile_frames
        self.scratch_bytes = sum(member.scratch_bytes for member in members)

    def _serving(self, options: Options) -> Engine:
        for member in self.members:
            if (reason := member.unsupported(options)) is None:
                return member
        raise OptionError(f"the {self.name} engine cannot serve these options: {reason}; use --engine auto")

    def compute(self, spans: Sequence[Span]) -> None:
        self._serving(spans[0].options).compute(spans)

    def just_compiled(self) -> bool:
        return any(member.just_compiled() for member in self.members)


def probed(name: str, device: str, device_bytes: int | None = None) -> Engine:
    try:
        engine = engines.load(name, device, device_bytes)
        probe.check(engine)
    except SetupError:
        raise
    except Exception as error:
        detail = f"the {name} engine fails on {device} ({describe(error)}); use another engine"
        raise SetupError(detail, code="engine_unavailable") from error
    return engine


def choose(name: str, device: str, device_bytes: int | None = None) -> Chain:
    """The named engine, or under `auto` the best that passes the probe, with notes on those that were passed over."""
    if name != "auto":
        return Chain([probed(name, device, device_bytes)], [])
    notes: list[str] = []

    def attempt(candidate: str) -> list[Engine]:
        try:
            return [probed(candidate, device, device_bytes)]
        except SetupError as error:
            notes.append(error.detail)
            return []

    if device == "cpu":
        members = attempt("simd") or attempt("torch")
    else:
        members = attempt("kaldifeat") + attempt("torch")
        if fused := attempt("triton"):
            if all(probe.seconds_per_frame(fused[0]) < probe.seconds_per_frame(other) for other in members):
                members = fused + members[-1:]
            else:
                notes.append(f"the triton engine is not the fastest on {device}")
    if not members:
        raise SetupError("; ".join(notes), code="engine_unavailable")
    return Chain(members, notes)
