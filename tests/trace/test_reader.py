"""tutti trace, on files that are written here."""

from acting import pick
from writing import BROADCAST, CLOCK, FOLD, MORE, PUSH, SEND, SHIFT, US, WAIT, FileTest, call


class Reader(FileTest):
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
        self.write(2, 7, teams, version=3)
        self.write(3, 7, teams).write_bytes(b"")
        as_text = self.write(4, 7, teams)
        as_text.write_bytes(as_text.read_bytes().replace(b"first\n", b"first\r\n"))
        self.write(5, 7, teams, host="b")
        summary, spans = self.read_trace()
        self.assertEqual(pick(spans, "track", rank=0), ["team 0"])
        for sentence in (
            "rank0.tutti-trace is cut short",
            "rank2.tutti-trace is left out: it is of version 3",
            "rank3.tutti-trace is left out: it has only 0 bytes",
            "rank4.tutti-trace is left out: .* copied as text",
            "Two files hold rank 1",
            "no trace of rank 2, rank 3, rank 4, rank 6",
            "3 records of rank 0 are cut off",
        ):
            self.assertRegex("\n".join(summary["missing"]), sentence)

    def test_refusals(self):
        self.assertIn("name one folder", self.tutti("trace", status=2).stderr)
        self.assertIn("'absent'", self.tutti("trace", "absent", status=1).stderr)
        self.assertIn("TUTTI_TRACE", self.tutti("trace", ".", status=1).stderr)
        path = self.write(0, 1, [])
        self.assertIn("over a rank's trace", self.tutti("trace", "-o", path, "trace", status=2).stderr)
        self.assertIn("No space", self.tutti("trace", "-o", "/dev/full", "trace", status=1).stderr)
        path.write_text("{}" * 4096)
        self.assertIn("does not begin as a trace", self.tutti("trace", "trace", status=1).stderr)
