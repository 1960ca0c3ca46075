"""tutti trace, on files that are cut or damaged."""

import json
import os
import random
import struct

from acting import pick
from writing import BROADCAST, CALL, CLOCK, END, FOLD, MESSAGES, MORE, PUSH, SEND, SHIFT, US, WAIT, FileTest, call

TEAM_COUNTER = 4096 + 3 * (64 + (16 << SHIFT))
TEAM_RING = TEAM_COUNTER + 64
YEARS = 1 << 62


def sums(rank, calls=5, **shape):
    """Call n runs from 100 n us to 50 us later, in 4 records. Rank 1 comes 30 us late, and rank 2 10 us."""
    starts = {n: (100 * n + (0, 30, 10)[rank]) * US for n in range(1, calls + 1)}
    return [r for n, start in starts.items() for r in call(n, start, (100 * n + 50) * US, [(WAIT, start)], **shape)]


def overwrite(path, at, content):
    with path.open("r+b") as file:
        file.seek(at)
        file.write(content)


def zero_body(path):
    overwrite(path, 4096, bytes(path.stat().st_size - 4096))


class Damage(FileTest):
    def write_job(self, calls=5, **options):
        return [self.write(rank, 3, [sums(rank, calls)], **options) for rank in range(3)]

    def write_stuck_job(self):
        """Rank 1 has not come to collective 6."""
        tails = [call(6, 600 * US, None), [], call(6, 610 * US, None)]
        return [self.write(rank, 3, [sums(rank) + tails[rank]], closed=0) for rank in range(3)]

    def assert_figures(self, held, sentence, calls=5):
        """Rank 2 holds that many calls. Returns what is missing."""
        summary, spans = self.read_trace()
        (communicator,) = summary["communicators"]
        self.assertEqual([(row["name"], row["calls"]) for row in communicator["calls"]], [("all_reduce", calls)])
        ranks = [(rank["calls"], rank["time_us"], rank["kept_waiting_us"]) for rank in communicator["ranks"]]
        waited = 25 * held + 30 * (calls - held)
        self.assertEqual(ranks, [(calls, 50 * calls, 0), (calls, 20 * calls, waited), (held, 40 * held, 0)])
        self.assertAlmostEqual(communicator["calls"][0]["time_us"], 110 / 3 * held + 35 * (calls - held), 2)
        self.assertEqual(communicator["straggler"], 1)
        self.assertLess(max(pick(spans, "end")), 2000)
        missing = "\n".join(summary["missing"])
        self.assertRegex(missing, sentence)
        return missing

    def test_what_a_cut_file_lacks_is_unknown(self):
        for size, held in ((4096, 0), (TEAM_COUNTER + 4, 0), (TEAM_RING, 0), (TEAM_RING + 16 * 11, 2)):
            with self.subTest(size):
                os.truncate(self.write_stuck_job()[2], size)
                missing = self.assert_figures(held, "rank2.tutti-trace is cut short")
                self.assertIn(", rank 0 never finished collective 6, all_reduce; rank 1 never began it", missing)

    def test_the_first_rank_s_file_is_cut(self):
        os.truncate(self.write_job()[0], TEAM_RING)
        (communicator,) = self.read_trace()[0]["communicators"]
        self.assertEqual([rank["kept_waiting_us"] for rank in communicator["ranks"]], [0, 100, 0])

    def test_a_call_with_a_team_cut_off_is_unknown(self):
        self.write_job()
        path = self.write(2, 3, [sums(2), sums(2)])
        os.truncate(path, path.stat().st_size - (16 << SHIFT) + 16 * 12)
        self.assert_figures(3, "8 records of rank 2")

    def test_a_cut_that_takes_no_record(self):
        os.truncate(self.write_job()[2], TEAM_RING + 16 * 20)
        self.assert_figures(5, "^rank2.tutti-trace is cut short[^\n]*$")

    def test_a_zeroed_body(self):
        zero_body(self.write_job()[2])
        self.assert_figures(0, "the trace of rank 2 lacks collectives that other ranks finished, first collective 1:")

    def test_a_zeroed_body_of_a_killed_rank(self):
        zero_body(self.write_stuck_job()[2])
        self.assertIn("all_reduce; rank 1 never began it", self.assert_figures(0, "the trace of rank 2 lacks"))

    def test_a_zeroed_body_with_broadcasts_and_messages(self):
        records = sums(0, collective=BROADCAST) + call(6, 700 * US, 710 * US, collective=MESSAGES)
        zero_body([self.write(rank, 3, [records]) for rank in range(3)][2])
        summary, _ = self.read_trace()
        rows = [(row["name"], row["calls"], row["time_us"]) for row in summary["communicators"][0]["calls"]]
        self.assertEqual(rows, [("broadcast", 5, 250), ("messages", 1, 10)])
        self.assertRegex(" ".join(summary["missing"]), "the trace of rank 2 lacks")

    def test_a_root_that_ran_ahead_is_no_damage(self):
        self.write(0, 3, [call(1, US, 2 * US, collective=BROADCAST)])
        self.write(1, 3, [call(1, US, None, collective=BROADCAST)])
        self.write(2, 3, [[]])
        self.assertEqual(
            self.read_trace()[0]["missing"],
            ["In 0000000000000abc, rank 1 never finished collective 1, broadcast; rank 2 never began it"],
        )

    def test_a_dropped_call_was_begun(self):
        self.write(0, 2, [sums(0, 12, collective=BROADCAST)])
        self.write(1, 2, [call(1, US, None, collective=BROADCAST)])
        self.assertRegex(self.read_trace()[0]["missing"][0], "rank 1 never finished collective 1, broadcast$")

    def test_one_record_that_cannot_be(self):
        cases = {
            "a start in years": (8, (CALL, YEARS, 66), 4),
            "the last end in years": (19, (END, YEARS, 0), 4),
            "the last end after the close": (19, (END, 1001 * US, 0), 4),
            "a start before the opening": (0, (CALL, 2**64 - US, 64), 4),
            "a start after its step": (8, (CALL, 320 * US, 66), 4),
            "an end after the next start": (11, (END, 420 * US, 0), 3),
            "no end": (11, (0, 0, 0), 4),
            "an end that became a step": (11, (FOLD, 350 * US, 0), 4),
            "a number too high": (8, (CALL, 310 * US, 99), 3),
            "the last number too high": (16, (CALL, 510 * US, 99), 4),
            "the last number too low": (16, (CALL, 510 * US, 64), 3),
        }
        self.write_job()
        for name, (place, record, held) in cases.items():
            with self.subTest(name):
                records = sums(2)
                records[place] = record
                self.write(2, 3, [records], clock=[(END, 1000 * US, 0)] if "close" in name else [])
                self.assert_figures(held, r"^In \w+, \d records of rank 2 are [^\n]*damaged, and are left out$")

    def test_a_counter_that_cannot_be(self):
        for counter, held in ((0, 0), (11, 2), (24, 5), (20 + (1 << 40), 5)):
            with self.subTest(counter):
                overwrite(self.write_job()[2], TEAM_COUNTER, struct.pack("<Q", counter))
                self.assert_figures(held, r"^In \w+, \d+ records of rank 2 are [^\n]*$")

    def test_a_zeroed_ring_that_was_full(self):
        overwrite(self.write_job(12)[2], TEAM_RING, bytes(16 << SHIFT))
        self.assert_figures(0, "the oldest 32 records were dropped.*\n.*32 records of rank 2", calls=8)

    def test_ranks_that_differ_on_a_finished_call(self):
        overwrite(self.write_job()[2], TEAM_RING + 16 * 9, struct.pack("<Q", 999))
        self.assert_figures(4, "records of 1 finished collectives differ, first of collective 3", calls=4)

    def test_ranks_that_differ_on_the_first_number(self):
        overwrite(self.write_job()[2], 24, struct.pack("<Q", 63))
        summary, _ = self.read_trace()
        self.assertEqual(summary["communicators"][0]["straggler"], None)
        self.assertRegex(" ".join(summary["missing"]), "finished collectives differ")

    def test_a_header_s_time_that_cannot_be(self):
        overwrite(self.write_job()[0], 32, struct.pack("<Q", YEARS))
        self.assertEqual(self.read_trace()[0]["missing"][0], "rank0.tutti-trace is left out: its header is damaged")

    def test_the_proxy_s_work_that_cannot_be(self):
        work = [(US, 64, US), (YEARS, 64, US), (US, YEARS, US), (US, 64, 1000 * US)]
        proxy = [record for start, size, time in work for record in ((SEND, start, 0), (MORE, size, time))]
        self.write(0, 1, [], proxy=proxy, clock=[(END, 1000 * US, 0)])
        summary, _ = self.read_trace()
        self.assertEqual(
            summary["communicators"][0]["proxy"], [{"name": "send", "spans": 1, "time_us": 1, "bytes": 64}]
        )
        self.assertRegex(" ".join(summary["missing"]), "6 records of rank 0")

    def test_a_reading_of_a_gpu_s_clock_that_cannot_be(self):
        lead = 17 * 10**17
        for wrong in range(4):
            with self.subTest(wrong):
                times = [(n * US, lead + n * US + (n == wrong) * (1 << 40)) for n in range(4)]
                clock = [record for host, device in times for record in ((CLOCK, host, 0), (MORE, device, 0))]
                calls = call(1, lead + 60 * US, lead + 70 * US) + call(2, lead + 80 * US, lead + YEARS)
                self.write(0, 1, [calls], gpu="0123", clock=clock)
                summary, spans = self.read_trace()
                self.assertEqual(pick(spans, "ts", "end"), [(60, 70)])
                self.assertRegex(" ".join(summary["missing"]), "records of rank 0")

    def test_a_real_job_s_last_time_is_after_its_close(self):
        self.finish(self.act(1, "*:sum:1 *:sum:2", TUTTI_TRACE="trace", TUTTI_TRACE_EVENTS=1 << SHIFT))
        (path,) = self.folder.glob("trace/*")
        ring = 4096 + 3 * 64
        (end,) = struct.unpack_from("<Q", path.read_bytes(), ring + 16 * 5)
        overwrite(path, ring + 16 * 5, struct.pack("<Q", end + 10**15))
        summary, spans = self.read_trace()
        self.assertEqual(pick(spans, "count", cat="call"), [1])
        self.assertRegex(" ".join(summary["missing"]), "3 records of rank 0")

    def test_any_damage_gives_json_or_a_message(self):
        clock = [(CLOCK, 5, 0), (MORE, 7, 0)] * 2
        calls = [call(n, n * US, n * US + 9, [(PUSH, n * US + 2), (FOLD, n * US + 3)]) for n in range(1, 9)]
        teams = [[record for records in calls for record in records]] * 2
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
