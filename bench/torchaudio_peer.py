"""torchaudio's Kaldi-compatible fbank, also where the package itself does not import.

PyPI's torchaudio is a CUDA build, which fails beside a CPU torch, but `compliance/kaldi.py` is plain Python. Install
it apart (`pip install --no-deps --target DIR torchaudio`) and set TORCHAUDIO_DIR=DIR.
"""

import importlib.util
import os
import sys
import types
from pathlib import Path


def load():
    """The module `torchaudio.compliance.kaldi`, or ImportError."""
    folder = os.environ.get("TORCHAUDIO_DIR")
    if not folder:
        try:
            return importlib.import_module("torchaudio.compliance.kaldi")
        except OSError as error:
            raise ImportError(f"torchaudio is built for another torch: {error}") from error
    spec = importlib.util.spec_from_file_location("torchaudio_kaldi", Path(folder, "torchaudio/compliance/kaldi.py"))
    module = importlib.util.module_from_spec(spec)
    stand_in = types.ModuleType("torchaudio")  # the file imports its package, but only for MFCCs
    sys.modules.setdefault("torchaudio", stand_in)
    try:
        spec.loader.exec_module(module)
    finally:
        if sys.modules["torchaudio"] is stand_in:
            del sys.modules["torchaudio"]
    return module
