"""Speed and peak memory for one long WAV file. Each contender is a process of its own, and its start-up counts."""

import resource
import shutil
import sys
from pathlib import Path

import psutil

import peers
import workbench

IN_PROCESS = """
import sys, peers, soundfile
name, path = sys.argv[1:]
peers.MAKERS[name]()(path if name == "fbankd" else soundfile.read(path, dtype="float32")[0])
"""
CAP = psutil.virtual_memory().total * 2 // 3  # so that a peer fails, and not the machine


def measure(speech, scratch, quick):
    results = {"cap MiB": CAP >> 20}
    for seconds in [30] if quick else [600, 3600, 36_000]:
        path = speech.write(scratch / "long.wav", seconds)
        commands = {
            name: [sys.executable, "-c", IN_PROCESS, name, path]
            for name in (["fbankd"] if quick else peers.installed())
        }
        commands["fbankd extract"] = [
            *workbench.FBANKD,
            "extract",
            path,
            scratch / "out",
            "--workers=1",
            "--storage=numpy_files",
        ]
        if shutil.which(peers.KALDI[0]):
            commands["kaldi"] = [*peers.KALDI, f"scp:echo a {path}|", "ark:/dev/null"]
        results[f"{seconds} s"] = rows = {}
        for name, command in commands.items():
            popen = {"cwd": Path(__file__).parent, "preexec_fn": _cap_memory}
            peak, status = workbench.peak_of(command, **popen)
            shutil.rmtree(scratch / "out", ignore_errors=True)
            rows[name] = (
                {"failed at MiB": peak}
                if status
                else {"peak MiB": peak, "seconds": workbench.seconds_of(command, **popen)}
            )
            shutil.rmtree(scratch / "out", ignore_errors=True)
    return results


def _cap_memory():
    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))


if __name__ == "__main__":
    workbench.main(__doc__, measure)
