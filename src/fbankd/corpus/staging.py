"""Makes a cut fit to be written to a manifest that loads from anywhere."""

from __future__ import annotations

import hashlib
import json
import os
from pathlib import Path

from fbankd.corpus import cuts, disk
from fbankd_core.errors import InputError

FOLDER = "inputs"
_FILE_TYPES = {"memory_lilcom": ("lilcom_files", ".llc"), "memory_npy": ("numpy_files", ".npy")}


def as_json(cut: cuts.Cut, root: Path) -> str:
    """Changes `cut`: paths become absolute, old features go, and audio and arrays held in memory become files."""
    if not isinstance(cut["id"], str) or not cut["id"]:
        raise ValueError(f"its id is {cut['id']!r}")
    cut.pop("features", None)
    simple = (
        cuts.kind(cut) != cuts.MIXED and not cut.get("custom") and not (cut.get("recording") or {}).get("transforms")
    )
    for source in (cut.get("recording") or {}).get("sources", ()) if simple else cuts.audio_sources(cut):
        if source["type"] == "memory":
            source.update(type="file", source=str(root / FOLDER / _save(source["source"], ".audio", root)))
        elif source["type"] == "file" and not os.path.isabs(source["source"]):
            source["source"] = os.path.abspath(source["source"])
    try:
        return json.dumps(cut)
    except TypeError:
        for part in cuts.parts(cut):
            if cuts.MONO in part.values():
                part.pop("features", None)
            if part.get("storage_type") in _FILE_TYPES:
                kind, suffix = _FILE_TYPES[part["storage_type"]]
                key = _save(part["storage_key"], suffix, root)
                part.update(storage_type=kind, storage_path=str(root / FOLDER), storage_key=key)
    try:
        return json.dumps(cut, default=_plain)
    except TypeError as error:
        raise InputError(f"the cut {cut['id']!r} cannot go into a manifest ({error}); remove that field") from None


def _plain(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if getattr(value, "ndim", None) == 0:  # a numpy scalar
        return value.item()  # type: ignore[attr-defined]
    raise TypeError(f"it holds a {type(value).__name__}")


def _save(data: bytes, suffix: str, root: Path) -> str:
    digest = hashlib.blake2b(data, digest_size=16).hexdigest()
    name = f"{digest[:2]}/{digest[2:]}{suffix}"
    if not (root / FOLDER / name).exists():
        with disk.whole_file(root / FOLDER / name) as file:
            file.write(data)
    return name
