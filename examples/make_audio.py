"""Synthesise the bundled sample speech. Needs espeak-ng."""

import io
import subprocess
from pathlib import Path

import numpy as np
import soundfile
import soxr

SENTENCES = {
    "harbour.flac": ("en-gb", "The last ferry left the harbour at six, and the fog came in behind it."),
    "kitchen.flac": ("en-us+f3", "Please put the fresh bread on the top shelf, next to the jar of plums."),
    "station.wav": ("en-us", "Which platform does the night train leave from?"),
}


def speak(text, voice, rate):
    """Speech as int16, over a faint hiss: no microphone gives digital silence or empty bands."""
    wav = subprocess.run(["espeak-ng", "-v", voice, "--stdout", text], check=True, capture_output=True).stdout
    speech, native_rate = soundfile.read(io.BytesIO(wav))
    speech = soxr.resample(speech, native_rate, rate)
    return np.round(speech * 16384 + np.random.default_rng(0).normal(0, 20, len(speech))).astype(np.int16)


if __name__ == "__main__":
    for name, (voice, text) in SENTENCES.items():
        soundfile.write(Path(__file__).parent / "audio" / name, speak(text, voice, 16000), 16000)
