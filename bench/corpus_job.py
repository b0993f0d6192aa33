"""Ten hours in clips of 2 to 20 s with two workers: the whole `fbankd extract` command against lhotse's, two jobs."""

import os
import shutil
import statistics
import sys

import soundfile
from lhotse import CutSet, Recording

import workbench

LHOTSE = [sys.executable, "-c", "from lhotse.bin.lhotse import cli; cli()", "feat", "extract-cuts"]


def compare(speech, scratch, seconds, rounds, suffix, storage):
    audio, out, manifest = scratch / "audio", scratch / "out", scratch / "cuts.jsonl.gz"
    audio.mkdir()
    for number, clip in enumerate(speech.clips(seconds)):
        soundfile.write(audio / f"{number}.{suffix}", clip, workbench.RATE)
    cuts = CutSet([Recording.from_file(path).to_cut() for path in sorted(audio.iterdir())])
    cuts.to_file(manifest)
    commands = {
        "fbankd": [*workbench.FBANKD, "extract", manifest, out, "--workers=2", "--device=cpu", "--storage", storage],
        "lhotse": [*LHOTSE, manifest, out / "cuts.jsonl.gz", out / "feats", "-j2", "--storage-type", storage],
    }
    peaks, timings = {}, {name: [] for name in commands}
    for _ in range(rounds + 1):
        for name, command in commands.items():
            os.sync()  # lhotse leaves its output unsynced, which must not slow the next run
            if name in peaks:
                timings[name].append(workbench.seconds_of(command))
            else:
                peaks[name] = workbench.peak_of(command)[0]
            assert len(CutSet.from_file(out / "cuts.jsonl.gz").to_eager()) == len(cuts), name
            shutil.rmtree(out)
    shutil.rmtree(audio)
    return {name: {"seconds": statistics.median(timings[name]), "peak MiB": peaks[name]} for name in commands}


def measure(speech, scratch, quick):
    size = (44, 1) if quick else (36_000, 3)
    return {
        "FLAC to lilcom": compare(speech, scratch, *size, "flac", "lilcom_chunky"),
        "WAV to numpy files": compare(speech, scratch, *size, "wav", "numpy_files"),
    }


if __name__ == "__main__":
    workbench.main(__doc__, measure)
