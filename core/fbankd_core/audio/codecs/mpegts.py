"""MPEG transport streams. FFmpeg skips damage in them without a word, so it is given only what lies before any.

It also follows one track by its number, and so misses a joined file whose tracks differ. The stream's tables show where
such a file begins.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator

import numpy as np

from fbankd_core.audio.codecs import ffmpeg, tags
from fbankd_core.audio.codecs.table import SNIFF_BYTES, Codec, other_format_at
from fbankd_core.audio.decoder import Decoder, damaged
from fbankd_core.buffers import Buffer

_SYNC = b"G"  # begins every packet
_PACKET_BYTES = (188, 192)  # the longer kind has a timestamp before the sync byte
_STEP_PACKETS = 1024
_PROGRAMS, _TRACKS = 0, 2  # the ids of the table of programs (PAT), and of a program's table of tracks (PMT)
_NUMBER = 0x1FFF  # the bits of a packet's or a track's number (PID)
_BITS_REVERSED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def open_file(file: Buffer, codec: Codec) -> Decoder:
    file = tags.without_trailing(file)
    start = file.read(0, SNIFF_BYTES)
    first, size = max(
        ((offset, size) for size in _PACKET_BYTES for offset in range(size)),
        key=lambda layout: _packets_in(start[layout[0] :], layout[1]),
    )
    end = first
    while count := _packets_in(file.read(end, size * _STEP_PACKETS), size):
        end += count * size
    whole = file.part(0, end)
    decoder = ffmpeg.open_until(whole, codec, _changes(whole, first, size))
    if decoder.file_bytes is None and tags.skip(file, end) < file.size:
        if other_format_at(file, after := end - (size - 188), codec):
            decoder.file_bytes = after
        else:
            decoder.flaw = damaged(f"the packet at byte {end} is broken")
    return decoder


def _packets_in(data: bytes, size: int) -> int:
    """How many packets in a row the data begins with."""
    syncs = data[::size]
    return len(syncs) - len(syncs.lstrip(_SYNC))


def _changes(file: Buffer, first: int, size: int) -> Iterator[tuple[int, set[int]]]:
    """Each offset at which the tables drop some tracks or give them another encoding, and those tracks."""
    programs: dict[tuple[int, int], dict[int, int]] = {}  # their tracks, by their name and their table's packets
    programs_at = 0
    for offset, number, table in _tables(file, first, size):
        if table[0] == _PROGRAMS:
            entries = (struct.unpack_from(">HH", table, at) for at in range(8, len(table) - 3, 4))
            keys = [(name, packets & _NUMBER) for name, packets in entries]
            earlier, programs, programs_at = programs, {key: programs.pop(key, {}) for key in keys}, offset
            ended = {track for tracks in earlier.values() for track in tracks}
        elif (key := (int.from_bytes(table[3:5], "big"), number)) in programs:
            before, programs[key] = programs[key], dict(_tracks(table))
            ended = {track for track, _ in before.items() - programs[key].items()}
        else:
            continue
        if ended:
            yield programs_at if programs_at == offset - size else offset, ended


def _tables(file: Buffer, first: int, size: int) -> Iterator[tuple[int, int, bytes]]:
    """Each table that is whole in one packet, without its checksum, after that packet's offset and number."""
    for start in range(first, file.size, size * _STEP_PACKETS):
        data = file.read(start, size * _STEP_PACKETS)
        begins_something = np.frombuffer(data, np.uint8)[1::size] & 0x40
        for at in (np.flatnonzero(begins_something) * size).tolist():
            packet = data[at : at + 188]
            payload = packet[5 + packet[4] if len(packet) == 188 and packet[3] & 0x20 else 4 :]
            table = payload[1 + payload[0] :] if payload else b""
            if len(table) < 12 or table[0] not in (_PROGRAMS, _TRACKS) or table[1] < 0x80:
                continue
            table = table[: 3 + (int.from_bytes(table[1:3], "big") & 0xFFF)]
            # The checksum is zlib's with each byte's bits in the other order. Byte 5 says whether the table is in
            # force yet, and byte 7 whether it has more sections.
            is_intact = len(table) >= 12 and zlib.crc32(table.translate(_BITS_REVERSED)) == 0xFFFFFFFF
            if is_intact and table[5] & 1 and not table[7]:
                yield start + at - (size - 188), int.from_bytes(packet[1:3], "big") & _NUMBER, table[:-4]


def _tracks(table: bytes) -> Iterator[tuple[int, int]]:
    """Each track's number and encoding."""
    at = 12 + (int.from_bytes(table[10:12], "big") & 0xFFF)
    while at + 5 <= len(table):
        encoding, number, more = struct.unpack_from(">BHH", table, at)
        yield number & _NUMBER, encoding
        at += 5 + (more & 0xFFF)
