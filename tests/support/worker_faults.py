"""Faults for workers, set off by an item's length or by a file."""

from support.processes import with_faults

ABORTS, HANGS, HOARDS = 16_001, 16_002, 16_003  # lengths in samples

_CODE = """
import os, sys, time
if "fbankd_workers.child.worker" in sys.orig_argv[-1]:
    if os.path.exists({folder!r} + "/cannot-start"):
        os._exit(7)
    from fbankd_core.engines.simd import SimdEngine
    from fbankd_workers.jobs import features_job

    def misbehave(length):
        if length == {aborts}:
            os.abort()
        if length == {hangs}:
            time.sleep(600)
        if length == {hoards}:
            b"x" * (512 << 20)

    def finish(self, last=None, real=features_job.Pipeline.finish):
        misbehave(0 if last is None else len(last))
        return real(self, last)

    def compute(self, spans, real=SimdEngine.compute):
        if os.path.exists({folder!r} + "/slow"):
            time.sleep(0.1)
        for span in spans:  # a small batch of waveforms has no pipelines
            misbehave(len(span.run.samples))
        real(self, spans)

    features_job.Pipeline.finish, SimdEngine.compute = finish, compute
"""


def faulty_workers(folder):
    """While `folder` holds a file `slow`, each tile takes 0.1 s; while it holds `cannot-start`, new workers exit."""
    return with_faults(folder, _CODE.format(folder=str(folder), aborts=ABORTS, hangs=HANGS, hoards=HOARDS))
