"""Writes trace files from the description in docs/tracing.md. They are of version 1, which every later release must
read."""

import struct

from acting import JobTest

MORE, CALL, END, WAIT, PUSH, FOLD, SEND, CLOCK = 1, 2, 3, 8, 9, 10, 32, 48
ALL_REDUCE, BROADCAST, MESSAGES, FLOAT32 = 0, 3, 10, 7
HEADER = struct.Struct("<8sIIQQQQiiiiII16s72s48s48s128s1024s2048s")
FIRST_SEQUENCE, SHIFT = 64, 5
US = 1000


def bank(tracks):
    counters, rings = b"", b""
    for records in tracks:
        ring = [bytes(16)] * (1 << SHIFT)
        for n, (kind, wide, number) in enumerate(records):
            ring[n % len(ring)] = struct.pack("<QQ", wide, number << 16 | (n >> SHIFT & 255) << 8 | kind)
        counters += struct.pack("<Q56x", len(records))
        rings += b"".join(ring)
    return counters + rings


def call(number, start, end, steps=(), collective=ALL_REDUCE):
    opening = [(CALL, start, FIRST_SEQUENCE + number - 1), (MORE, 1000, 1 << 16 | FLOAT32 << 6 | collective)]
    return opening + [(kind, time, 0) for kind, time in steps] + ([(END, end, 0)] if end else [])


class FileTest(JobTest):
    def write(self, rank, size, teams, host="a", wall=10**18, gpu="", proxy=(), clock=(), version=1, closed=1):
        """The host's clock is 0 when the file is opened."""
        texts = ["cpu", host, host, gpu or host, "", "", "first\nsecond\n"]
        numbers = [version, closed, 0xABC, FIRST_SEQUENCE, 0, wall, rank, size, 100 + rank, 0, len(teams), SHIFT]
        header = HEADER.pack(b"TuttiTrc", *numbers, *(text.encode() for text in texts)).ljust(4096, b"\0")
        path = self.folder / f"trace/rank{rank}.tutti-trace"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(header + bank([[], proxy, clock]) + bank(teams))
        return path
