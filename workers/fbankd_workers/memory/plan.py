"""Divides the memory budget. Pure arithmetic on measured baselines."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from fbankd_core.engines.locking import PROBE_BYTES
from fbankd_core.errors import SetupError
from fbankd_core.sizes import GIB, KIB, MIB, format_size
from fbankd_workers.memory.machine import Footprint
from fbankd_workers.settings import Workload

RELAY_BYTES = 8 * MIB  # where a decoder and the GPU workers exchange its tiles
LOCKED_PAYLOAD, MOST_LOCKED_PAYLOAD = 256 * MIB, GIB  # for each GPU worker, and for all
_PAGE = 64 * KIB  # a multiple of the size of a page, on any machine
MOST_EXTRA_HEAP = 256 * MIB
_BUDGET_STEP = 8 * MIB  # more than baselines vary from one start to the next


@dataclass(frozen=True)
class WorkerMemory:
    """A worker's process, as measured after warm-up."""

    footprint: Footprint
    scratch: int  # its engine's
    decodes: bool = True
    relays: bool = False
    pinned: int = 0  # its engine's, which some drivers do not show in the footprint

    @property
    def exchange(self) -> int:
        """Its own part of the arena."""
        return RELAY_BYTES if self.relays else 0 if self.decodes else PROBE_BYTES


@dataclass(frozen=True)
class MemoryPlan:
    budget: int
    terms: dict[str, int]  # they add up to the budget
    job_heap: int  # what a decoding worker may allocate beyond its baseline and its engine's scratch
    payload: int
    window: int = 0  # how much of the arena, from its start, GPU workers page-lock


def _fixed_terms(budget: int, front: int, workers: Sequence[WorkerMemory], workload: Workload) -> dict[str, int]:
    decoding = sum(worker.decodes for worker in workers)
    terms = {
        "front end": front,
        "front end growth": workload.front_bytes(budget),
        "shared libraries": max(worker.footprint.libraries for worker in workers),
        "worker baselines": sum(worker.footprint.private for worker in workers),
        "pinned memory": sum(max(worker.pinned, worker.footprint.pinned) for worker in workers),
        "worker scratch": sum(worker.scratch for worker in workers) + decoding * workload.job_bytes,
        "audio commands": decoding * workload.command_bytes,
        "tile exchange": sum(worker.exchange for worker in workers),
        "margin": 16 * MIB + budget // 50,  # library pages touched later, page tables, socket buffers
    }
    return {name: size for name, size in terms.items() if size}


def fits(budget: int, front: int, workers: Sequence[WorkerMemory], workload: Workload) -> bool:
    return sum(_fixed_terms(budget, front, workers, workload).values()) + workload.least_payload <= budget


def least_budget(front: int, workers: Sequence[WorkerMemory], workload: Workload) -> int:
    budget = _BUDGET_STEP
    while not fits(budget, front, workers, workload):
        budget += _BUDGET_STEP
    return budget + _BUDGET_STEP


def budget_for_payload(front: int, workers: Sequence[WorkerMemory], workload: Workload, payload: int) -> int:
    """The least budget with which these workers could lease `payload` bytes, with room for their baselines to vary."""
    budget, step = least_budget(front, workers, workload), 2 * _BUDGET_STEP
    while (missing := payload - make(budget, front, workers, workload).payload) > 0:
        budget += -(-missing // step) * step
    return budget + (step if payload else 0)


def make(budget: int, front: int, workers: Sequence[WorkerMemory], workload: Workload) -> MemoryPlan:
    if not fits(budget, front, workers, workload):
        least = least_budget(front, workers, workload)
        terms = {**_fixed_terms(least, front, workers, workload), "payloads": workload.least_payload}
        counts = Counter("decoder" if worker.relays else "worker" for worker in workers)
        asked = " and ".join(f"{count} {kind}(s)" for kind, count in counts.items())
        raise SetupError(
            f"a memory budget of {format_size(budget)} is too small for {asked}; the least that "
            f"would work is {format_size(least)} ("
            + ", ".join(f"{name} {format_size(size)}" for name, size in terms.items())
            + "). Raise --memory-budget"
            + "".join(f" or lower --{kind}s" for kind, count in counts.items() if count > 1),
            code="budget_too_small",
        )
    terms = _fixed_terms(budget, front, workers, workload)
    spare = budget - sum(terms.values()) - workload.least_payload
    # A share of what is spare goes to the workers' heaps: the index of a long M4A or WebM file lives there.
    decoding = sum(worker.decodes for worker in workers)
    extra_heap = min(spare // 4 // decoding, MOST_EXTRA_HEAP)
    terms["worker scratch"] += decoding * extra_heap
    terms["payloads"] = budget - sum(terms.values())
    # Locked pages are resident. Without waveforms, leases stand for workers' heaps, so locking would spend them twice.
    locked = (
        min(terms["payloads"], (len(workers) - decoding) * LOCKED_PAYLOAD, MOST_LOCKED_PAYLOAD) * workload.waveforms
    )
    window = (terms.get("tile exchange", 0) + locked) // _PAGE * _PAGE
    return MemoryPlan(budget, terms, workload.job_bytes + extra_heap, terms["payloads"], window)
