"""Kaldi-compatible fbank features: in this process with `fbank`, or from a service with `Client`."""

from fbankd.client import Client
from fbankd.local import fbank
from fbankd_core import __version__
from fbankd_core.errors import (
    AudioError,
    AuthError,
    ExtractionError,
    FbankdError,
    InputError,
    OptionError,
    SetupError,
    TooLargeError,
    UnavailableError,
)

__all__ = [
    "AudioError",
    "AuthError",
    "Client",
    "ExtractionError",
    "FbankdError",
    "InputError",
    "OptionError",
    "SetupError",
    "TooLargeError",
    "UnavailableError",
    "__version__",
    "fbank",
]
