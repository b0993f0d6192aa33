"""MPEG program streams, as on DVDs. FFmpeg follows one track by its number, and misses a joined file without it."""

from __future__ import annotations

from collections.abc import Iterator

from fbankd_core.audio.codecs import ffmpeg, table, tags
from fbankd_core.audio.codecs.table import Codec
from fbankd_core.audio.decoder import Decoder
from fbankd_core.buffers import Buffer

_START = b"\0\0\x01"  # begins every packet, and is followed by its kind
_END, _PACK, _PRIVATE = 0xB9, 0xBA, 0xBD
_MPEG_AUDIO, _PRIVATE_AUDIO = range(0xC0, 0xE0), range(0x80, 0xD0)
_HEAD_BYTES = 272  # hold the longest header of a packet, and the byte after it


def open_file(file: Buffer, codec: Codec) -> Decoder:
    file = tags.without_trailing(file)
    return ffmpeg.open_until(file, codec, _changes(file, codec))


def _changes(file: Buffer, codec: Codec) -> Iterator[tuple[int, set[int]]]:
    """Each offset at which a joined file begins whose audio lacks some earlier tracks, and those tracks."""
    earlier, tracks = set[int](), set[int]()
    clock, part_at = b"", 0
    for offset, head in _packets(file):
        is_foreign = not head.startswith(_START) and table.other_format_at(file, offset, codec)
        has_restarted = False
        if head.startswith(_START + bytes([_PACK])):
            # Each file starts the clock anew. Its bytes sort as its time does, and two bits tell MPEG-1 from MPEG-2.
            last, clock = clock, head[4:9]
            has_restarted = bool(last) and (clock < last or clock[0] >> 6 != last[0] >> 6)
        elif (track := _audio_track(head)) is not None:
            tracks.add(track)
        if has_restarted or is_foreign:
            if tracks and earlier - tracks:
                yield part_at, earlier - tracks
            earlier, tracks, part_at = earlier | tracks, set(), offset
        if is_foreign:
            yield offset, earlier
    if tracks and earlier - tracks:
        yield part_at, earlier - tracks


def _packets(file: Buffer) -> Iterator[tuple[int, bytes]]:
    """The offset and first bytes of each packet, and of anything else that lies between two."""
    offset = 0
    while offset >= 0 and len(head := file.read(offset, _HEAD_BYTES)) >= 14:
        yield offset, head
        if not head.startswith(_START) or head[3] < _END:
            offset = file.find(_START + bytes([_PACK]), offset + 1)
        elif head[3] == _PACK:
            offset += 14 + (head[13] & 7) if head[4] >> 6 else 12
        else:
            offset += 4 if head[3] == _END else 6 + int.from_bytes(head[4:6], "big")


def _audio_track(head: bytes) -> int | None:
    """FFmpeg's number for the track of a packet of audio."""
    if not head.startswith(_START):
        return None
    if head[3] in _MPEG_AUDIO:
        return 0x100 + head[3]
    if head[3] != _PRIVATE:
        return None
    if head[6] >> 6 == 2:  # MPEG-2 states the header's length
        payload = head[9 + head[8] :]
    else:  # MPEG-1 has stuffing, perhaps a buffer's size, and then one timestamp, two or none
        rest = head[6:].lstrip(b"\xff").ljust(3)
        rest = rest[2:] if rest[0] >> 6 == 1 else rest
        payload = rest[{2: 5, 3: 10}.get(rest[0] >> 4, 1) :]
    return payload[0] if payload and payload[0] in _PRIVATE_AUDIO else None
