"""tutti trace, on files that are written here from the description in docs/tracing.md. They are of version 1, which
every later release must read."""

import json
import random
import struct

from acting import JobTest, pick

MORE, CALL, END, WAIT, PUSH, FOLD, SEND, CLOCK = 1, 2, 3, 8, 9, 10, 32, 48
ALL_REDUCE, BROADCAST, FLOAT32 = 0, 3, 7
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


class Reader(JobTest):
    def write(self, rank, size, teams, host="a", wall=10**18, gpu="", proxy=(), clock=(), version=1):
        """The host's clock is 0 when the file is opened."""
        texts = ["cpu", host, host, gpu or host, "", "", "first\nsecond\n"]
        numbers = [version, 1, 0xABC, FIRST_SEQUENCE, 0, wall, rank, size, 100 + rank, 0, len(teams), SHIFT]
        header = HEADER.pack(b"TuttiTrc", *numbers, *(text.encode() for text in texts)).ljust(4096, b"\0")
        path = self.folder / f"trace/rank{rank}.tutti-trace"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(header + bank([[], proxy, clock]) + bank(teams))
        return path

    def test_where_the_time_went(self):
        steps = [(PUSH, 10 * US), (WAIT, 20 * US), (FOLD, 80 * US)]
        self.write(0, 3, [call(1, 10 * US, 100 * US, steps) + call(2, 200 * US, 230 * US), call(1, 12 * US, 110 * US)])
        self.write(1, 3, [call(1, 70 * US, 100 * US) + call(2, 200 * US, 230 * US)])
        self.write(2, 3, [call(1, 30 * US, 110 * US) + call(2, 220 * US, 230 * US)])
        summary, spans = self.read_trace()
        (communicator,) = summary["communicators"]
        self.assertEqual((summary["missing"], communicator["id"]), ([], "0000000000000abc"))
        (calls,) = communicator["calls"]
        self.assertEqual((calls["name"], calls["algorithm"], calls["calls"]), ("all_reduce", "second", 2))
        self.assertAlmostEqual(calls["time_us"], (100 + 30 + 80 + 30 + 30 + 10) / 3, 3)
        self.assertAlmostEqual(calls["waiting_us"], (60 + 40 + 20 + 20) / 3, 3)
        steps = [(step["name"], step["time_us"]) for step in communicator["steps"]]
        self.assertEqual(steps, [("wait", 60), ("fold", 20), ("push", 10)])
        self.assertEqual([rank["kept_waiting_us"] for rank in communicator["ranks"]], [0, 50, 20])
        self.assertEqual(communicator["straggler"], 1)
        self.assertEqual(
            pick(spans, "name", "ts", "dur", cat="step"), [("push", 10, 10), ("wait", 20, 60), ("fold", 80, 20)]
        )
        self.assertEqual(set(pick(self.read_trace("--teams", 1)[1], "track")), {"team 0"})

    def test_a_host_whose_time_of_day_is_wrong(self):
        # A broadcast may end on its root long before it begins elsewhere.
        self.write(0, 2, [call(1, 10 * US, 50 * US) + call(2, 60 * US, 61 * US, collective=BROADCAST)])
        late = call(1, 10 * US, 50 * US) + call(2, 900 * US, 901 * US, collective=BROADCAST)
        self.write(1, 2, [late], host="b", wall=10**18 + 7 * 10**9)
        summary, spans = self.read_trace()
        self.assertEqual(pick(spans, "ts", collective=1), [10, 10])
        self.assertEqual(summary["clocks"], ["The clock of b is moved back 7.00 s, and is right within 40.0 us"])

    def test_a_gpu_whose_clock_drifts_and_is_read_late(self):
        def device(host):
            return 17 * 10**17 + host + host // 20000

        seconds = 10**9
        readings = [(0, 0), (US * 50, 400 * US), (2 * seconds, 0)]
        clock = [record for at, late in readings for record in ((CLOCK, at + late, 0), (MORE, device(at), 0))]
        self.write(0, 1, [call(1, device(60 * US), device(seconds))], gpu="0123", clock=clock)
        ((start, end),) = pick(self.read_trace()[1], "ts", "end")
        self.assertAlmostEqual(start, 60, delta=0.02)
        self.assertAlmostEqual(end, 1e6, delta=0.02)

    def test_the_proxy_s_spans_overlap(self):
        work = [(10, 30), (20, 40), (25, 45), (41, 50)]
        self.write(0, 1, [], proxy=[r for a, b in work for r in ((SEND, a * US, 5), (MORE, 4096, (b - a) * US))])
        summary, spans = self.read_trace()
        self.assert_nested(spans)
        self.assertEqual(pick(spans, "ts", "end", peer=5, bytes=4096), work)
        self.assertEqual(
            summary["communicators"][0]["proxy"], [{"name": "send", "spans": 4, "time_us": 69, "bytes": 16384}]
        )

    def test_what_is_missing(self):
        teams = [call(1, US, 2 * US), call(1, US, 3 * US)]
        cut = self.write(0, 7, teams)
        (self.folder / "trace/copy.tutti-trace").write_bytes(self.write(1, 7, teams).read_bytes())
        cut.write_bytes(cut.read_bytes()[: -(16 << SHIFT)])
        self.write(2, 7, teams, version=2)
        self.write(3, 7, teams).write_bytes(b"")
        as_text = self.write(4, 7, teams)
        as_text.write_bytes(as_text.read_bytes().replace(b"first\n", b"first\r\n"))
        self.write(5, 7, teams, host="b")
        summary, spans = self.read_trace()
        self.assertEqual(pick(spans, "track", rank=0), ["team 0"])
        for sentence in (
            "rank0.tutti-trace is cut short",
            "rank2.tutti-trace is left out: it is of version 2",
            "rank3.tutti-trace is left out: it has only 0 bytes",
            "rank4.tutti-trace is left out: .* copied as text",
            "Two files hold rank 1",
            "no trace of rank 2, rank 3, rank 4, rank 6",
            "3 records are half written or damaged",
        ):
            self.assertRegex("\n".join(summary["missing"]), sentence)

    def test_any_damage_gives_json_or_a_message(self):
        steps = [(PUSH, 2 * US), (FOLD, 3 * US)]
        clock = [(CLOCK, 5, 0), (MORE, 7, 0)] * 2
        teams = [[record for n in range(1, 9) for record in call(n, US, 9 * US, steps)]] * 2
        paths = [self.write(n, 16, teams, f"host{n % 3}", gpu="1" * (n % 2), clock=clock) for n in range(16)]
        whole = [path.read_bytes() for path in paths]
        for seed in range(20):
            dice = random.Random(seed)
            for path, content in zip(paths, whole, strict=True):
                damaged = bytearray(content)
                for _ in range(dice.choice((1, 3, 100))):
                    at = dice.choice((dice.randrange(400), dice.randrange(4096, len(content))))
                    damaged[at] = dice.choice((0, 1, 2, 3, 255, dice.randrange(256)))
                path.write_bytes(damaged[: dice.choice((None, None, dice.randrange(len(content))))])
            with self.subTest(seed):
                self.tutti("trace", "trace")
                json.loads((self.folder / "trace/trace.json").read_text(), parse_constant=self.fail)

    def test_refusals(self):
        self.assertIn("name one folder", self.tutti("trace", status=2).stderr)
        self.assertIn("'absent'", self.tutti("trace", "absent", status=1).stderr)
        self.assertIn("TUTTI_TRACE", self.tutti("trace", ".", status=1).stderr)
        path = self.write(0, 1, [])
        self.assertIn("over a rank's trace", self.tutti("trace", "-o", path, "trace", status=2).stderr)
        self.assertIn("No space", self.tutti("trace", "-o", "/dev/full", "trace", status=1).stderr)
        path.write_text("{}" * 4096)
        self.assertIn("does not begin as a trace", self.tutti("trace", "trace", status=1).stderr)
