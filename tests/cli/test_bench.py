import calendar
import itertools
import json
import math
import os
import re
import shutil
import signal
import time
import unittest
from xml.etree import ElementTree

from harness import DROP_IN, FAULTY_NCCL, ON_STAND_IN, TUTTI, CommandTest, is_running, needs_stand_in

TYPES = [
    "int8",
    "uint8",
    "int32",
    "uint32",
    "int64",
    "uint64",
    "half",
    "float",
    "double",
    "bfloat16",
    "f8e4m3",
    "f8e5m2",
]
OPS = ["sum", "prod", "max", "min", "avg", "mulsum"]
QUICK = ("-n", 1, "-w", 0)
SMALL = ("-b", "4K", "-e", "4K", *QUICK)


def table(text):
    return [line.split() for line in text.splitlines() if not line.startswith("#")]


class BenchTest(CommandTest):
    def bench(self, *arguments, **variables):
        return json.loads(self.tutti("bench", "--json", *arguments, **variables).stdout)

    def assert_right(self, report, rows, in_place=0):
        wrong = [(row["out_of_place"]["wrong"], row["in_place"]["wrong"]) for row in report["results"]]
        self.assertEqual(wrong, [(0, in_place)] * rows)
        self.assertTrue(report["ok"])


class Table(BenchTest):
    def test_has_the_columns_and_footer_of_nccl_tests(self):
        out = self.tutti("bench", "--ranks", 2, "-b", 8, "-e", "1m", "-f", 32, "-n", 2).stdout
        rows = [line for line in out.splitlines() if not line.startswith("#")]
        self.assertEqual(len(rows), 4)
        for line, size in zip(rows, (8, 256, 8192, 262144), strict=True):
            self.assertEqual(line[:52], f"{size:12}  {size // 4:12}     float     sum      -1")
            ends = [word.end() for word in re.finditer(r"\S+", line)]
            self.assertEqual(ends[5:], [61, 69, 77, 85, 94, 102, 110, 118])
            self.assertEqual((line.split()[8], line.split()[12]), ("0", "0"))
        self.assertRegex(out, r"\n# +size +count +type +redop +root( +time +algbw +busbw +#wrong){2}\n")
        self.assertRegex(out, r"\n# Out of bounds values : 0 OK\n# Avg bus bandwidth    : [\d.e+-]+ \n")
        self.assertRegex(out, r"\n# Tutti [\d.]+: init [\d.]+ s, [\d.]+ MiB per rank\n")

    def test_a_comment_names_the_algorithm_where_it_changes(self):
        out = self.tutti("bench", "-g", 2, "-b", 8, "-e", "2M", "-f", 8, *QUICK, "-J", "out.json").stdout
        chosen = [row["algorithm"] for row in json.loads((self.folder / "out.json").read_text())["results"]]
        expected = [(name, str(8 * 8**i)) for i, name in enumerate(chosen) if i == 0 or name != chosen[i - 1]]
        self.assertGreater(len(expected), 1)
        self.assertEqual(re.findall(r"\n# Algorithm .*\(float\): (\S+)\n +(\d+)", out), expected)

    def test_timestamps(self):
        start = int(time.time()) - 1  # time() in C reads a coarser clock
        out = self.tutti("bench", "-t", 1, *SMALL, "-S", 1, "-J", "out.json", TZ="UTC0").stdout
        stamp = " ".join(table(out)[0][13:])
        self.assertTrue(start <= calendar.timegm(time.strptime(stamp, "%Y-%m-%d %H:%M:%S")) <= time.time())
        self.assertEqual(json.loads((self.folder / "out.json").read_text())["results"][0]["timestamp"], stamp)
        self.assertRegex(out, r"#wrong +timestamp\n")

    def test_cpu_time_replaces_only_the_time(self):
        out = self.tutti("bench", "-g", 2, *SMALL, "-C", 1, "-J", "out.json").stdout
        result = json.loads((self.folder / "out.json").read_text())["results"][0]["out_of_place"]
        self.assertRegex(out, r"root( +cputime +algbw +busbw +#wrong){2}\n")
        self.assertTrue(0 < result["cpu_time_us"] <= result["time_us"])
        shown = table(out)[0][5]
        self.assertAlmostEqual(float(shown), result["cpu_time_us"], delta=0.6 * 0.1 ** len(shown.partition(".")[2]))
        self.assertAlmostEqual(result["algbw"] * result["time_us"] * 1e3 / 4096, 1, places=3)

    def test_memory_on_the_cpu(self):
        report = self.bench("--ranks", 2, "-b", 8, "-e", "8M", "-f", 1 << 20, "-c", 0, *QUICK, "-M", 1)
        self.assertGreater(report["memory"]["user_allocated"], 12 << 20)

    def test_sizes(self):
        for flags, sizes in (
            (("-b", "1.5k", "-e", "3KiB", "-i", 768), [1536, 2304, 3072]),
            (("--minbytes", 0, "--maxbytes=16", "--stepfactor", 4), [0, 1, 4, 16]),
            (("-e", "3m"), [3 << 20]),
            (("-b", 64, "-e", 64, "-N", 3), [64] * 3),
            ((), [1024 * 4**i for i in range(9)]),
        ):
            with self.subTest(flags):
                out = self.tutti("bench", "-t", 1, "-d", "int8", "-c", 0, *QUICK, *flags).stdout
                self.assertEqual([(int(row[0]), row[8]) for row in table(out)], [(size, "N/A") for size in sizes])

    def test_output_file_is_replaced_only_by_results(self):
        path = self.folder / 'a "b".json'
        path.write_text("old" * 9999)
        self.tutti("bench", "-t", 1, *SMALL, "-J", path, "--vs", FAULTY_NCCL, status=1, FAULT="error")
        self.assertEqual(path.read_text(), "old" * 9999)
        out = self.tutti("bench", "--ranks", 2, *SMALL, "--output_file", path, "--report_algorithm").stdout
        report = json.loads(path.read_text())
        self.assertEqual((report["version"], report["backend"]), (1, "cpu"))
        self.assertGreater(report["libraries"][0]["memory_per_rank"], 0)
        self.assertEqual(report["results"][0]["algorithm"], table(out)[0][13])

    def test_a_least_bandwidth(self):
        out = self.tutti("bench", "--ranks", 2, *SMALL, status=1, NCCL_TESTS_MIN_BW="1e9").stdout
        self.assertRegex(out, r"Avg bus bandwidth .* FAILED")


class Collectives(BenchTest):
    def test_counts_bandwidths_and_results(self):
        # 4 ranks and 1000 floats: name, size, count, bytes behind algbw, busbw / algbw.
        for name, size, count, moved, factor in (
            ("all_reduce_perf", 4000, 1000, 4000, 1.5),
            ("all_gather", 3968, 248, 3968, 0.75),
            ("reduce_scatter", 3968, 248, 3968, 0.75),
            ("broadcast", 4000, 1000, 4000, 1),
            ("reduce", 4000, 1000, 4000, 1),
            ("gather", 3968, 248, 3968, 0.75),
            ("scatter", 3968, 248, 3968, 0.75),
            ("all_to_all", 3968, 248, 3968, 0.75),
            ("alltoallv", 656 + 1312 + 1984, 248, 3952, 0.75),
            ("sendrecv", 4000, 1000, 4000, 1),
            ("hypercube", 3968, 248, 2976, 1),
        ):
            with self.subTest(name):
                flags = ("--ranks", 2, "-g", 2, "-b", 4000, "-e", "12K", "-f", 8, "-r", 3, "-m", 2, "-u", 1)
                report = self.bench(name, *flags, *QUICK, "--vs", DROP_IN, "--repeats", 1)
                self.assert_right(report, 1)
                row = report["results"][0]
                result = row["out_of_place"]
                self.assertEqual((row["size"], row["count"], result["vs"]["wrong"]), (size, count, 0))
                self.assertAlmostEqual(result["algbw"] * result["time_us"] * 1e3 / moved, 1, places=3)
                self.assertAlmostEqual(result["busbw"] / result["algbw"], factor, places=3)

    def test_the_spread_of_alltoallv(self):
        # In floats, an even share is 248, and the weighted ones are 0, 165.3, 330.7 and 496.
        for spread, shares in (0, [248] * 4), (0.5, [124, 204, 288, 372]):
            report = self.bench(
                "alltoallv", "-g", 4, "-b", 4000, "-e", 4000, *QUICK, NCCL_TESTS_ALLTOALLV_SPREAD=spread
            )
            self.assertEqual(report["results"][0]["size"], 4 * sum(shares))
            self.assert_right(report, 1)

    def test_moe_moves_whole_tokens(self):
        for flags in (("-d", "bfloat16"), ("--by_expert", "--hosts", 2, "--experts", 9)):
            report = self.bench("moe", "--ranks", 3, "--hidden", 24, "-b", 8, "-e", "2K", "-f", 16, *QUICK, *flags)
            self.assert_right(report, 3)
            self.assertEqual([row["count"] % 24 for row in report["results"]], [0] * 3)

    def test_the_norm_is_checked_by_its_residual(self):
        flags = ("--ranks", 2, "--hidden", 24, "-d", "bfloat16", "-b", 48, "-e", "2K", "-f", 16, *QUICK)
        rows = self.bench("all_reduce_rms_norm", *flags)["results"]
        self.assertEqual([row["count"] for row in rows], [24, 16 * 24])
        self.assertEqual([(row["out_of_place"]["wrong"], row["in_place"]["wrong"]) for row in rows], [(0, None)] * 2)

    def test_every_type_and_operator(self):
        report = self.bench("--ranks", 3, "-d", "all", "-o", "all", *SMALL, "--vs", DROP_IN, "--repeats", 1)
        self.assertEqual([(row["type"], row["op"]) for row in report["results"]], [(t, o) for t in TYPES for o in OPS])
        self.assert_right(report, 72)

    def test_every_root(self):
        report = self.bench("scatter", "--ranks", 3, "-r", "all", *SMALL)
        self.assertEqual([row["root"] for row in report["results"]], [0, 1, 2])
        self.assert_right(report, 3)

    def test_one_rank(self):
        for name in ("reduce_scatter", "alltoallv", "hypercube"):
            self.assert_right(self.bench(name, "--ranks", 1, *SMALL), 1)

    def test_every_algorithm_by_name_and_number(self):
        accepted = re.findall(r"([\w-]+) \((\d+)\)", self.tutti("bench", "-k", "?", status=2).stderr)
        self.assertEqual(accepted[0], ("auto", "0"))
        chosen = set()
        for name, number in accepted:
            report = self.bench("--ranks", 2, *SMALL, "-k", name.upper() if int(number) % 2 else number)
            self.assertEqual(report["settings"]["kernel_num"], name)
            self.assert_right(report, 1)
            chosen.add(report["results"][0]["algorithm"])
        self.assertGreater(len(chosen), 1)

    def test_modes(self):
        for flags in ("-z 1 -a 0", "-z 2 -a 2 -c 3", "-z 3 -a 3 -m 3", "-R 1 -T 100", "-R 2 -u 3"):
            with self.subTest(flags):
                sizes = ("-b", "1K", "-e", "256K", "-f", 256)
                self.assert_right(self.bench("--ranks", 2, *sizes, "-n", 2, "--vs", DROP_IN, *flags.split()), 2)

    def test_odd_counts(self):
        for name, counts in ("all_reduce", [255, 16383]), ("all_gather", [83, 5459]), ("scatter", [83, 5459]):
            report = self.bench(name, "--ranks", 3, "--odd", "-u", 1, "-b", "1K", "-e", "64K", "-f", 64, *QUICK)
            self.assertEqual([row["count"] for row in report["results"]], counts)
            self.assert_right(report, 2)

    def test_larger_sizes_get_fewer_calls(self):
        flags = ("-t", 1, "-b", "1K", "-e", "64K", "-f", 4, "-n", 40, "-w", 8, "-c", 0, "--taper", "4K")
        log = self.tutti("bench", *flags, NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="COLL").stdout
        calls = [len(re.findall(f"AllReduce: .* count {256 * 4**i} ", log)) // 2 for i in range(4)]
        self.assertEqual(calls, [40 + 8 + 1, 40 + 8 + 1, 10 + 2 + 1, 5 + 1 + 1])

    def test_graphs_on_the_cpu_run_eagerly(self):
        report = self.bench("--ranks", 2, *SMALL, "-G", 10)
        self.assertEqual(report["settings"]["cudagraph"], 0)
        self.assertIn("eagerly", " ".join(report["notes"]))


class Processes(BenchTest):
    def assert_layout(self, report, ranks, processes):
        self.assertEqual((len(report["ranks"]), len({rank["pid"] for rank in report["ranks"]})), (ranks, processes))
        self.assert_right(report, 1)

    def test_threads_and_ranks_multiply(self):
        self.assert_layout(self.bench("-t", 3, *SMALL), 3, 1)
        self.assert_layout(self.bench("-g", 3, *SMALL), 3, 1)
        self.assert_layout(self.bench("--ranks", 2, "-t", 2, "-g", 2, "-p", 1, *SMALL), 8, 2)

    def test_the_default_count_follows_the_cores(self):
        count = max(2, min(8, len(os.sched_getaffinity(0))))
        self.assert_layout(self.bench(*SMALL), count, count)

    def test_under_tutti_run(self):
        out = self.tutti("run", "-n", 3, "--", TUTTI, "bench", "--json", *SMALL).stdout
        self.assert_layout(json.loads(out), 3, 3)
        self.assertIn("--ranks", self.tutti("run", "-n", 2, TUTTI, "bench", "--ranks", 2, status=2).stderr)

    @unittest.skipUnless(shutil.which("mpirun.openmpi"), "Open MPI is not installed")
    def test_under_mpirun(self):
        self.program = "mpirun.openmpi"
        flags = ["--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo", "-np", "3"]
        self.assert_layout(json.loads(self.tutti(*flags, TUTTI, "bench", "--json", *SMALL).stdout), 3, 3)

    def test_played_hosts(self):
        flags = ("--ranks", 3, "-t", 2, "--hosts", 2, *SMALL, "--vs", DROP_IN, "--repeats", 1)
        result = self.tutti("bench", "--json", *flags, NCCL_DEBUG="INFO")
        self.assert_layout(json.loads(result.stdout), 6, 3)
        places = re.findall(r"rank (\d) nRanks 6 nNodes 2 localRanks (\d)", result.stderr)
        self.assertEqual(sorted(places), [(str(rank), "4" if rank < 4 else "2") for rank in range(6) for _ in "ab"])
        self.assert_layout(self.bench("--hosts", 3, "-g", 1, *SMALL), 3, 3)

    def start_endless(self, ranks):
        process = self.start("bench", "--ranks", ranks, *SMALL, "-N", 0)
        pids = []
        while (line := process.stdout.readline()).startswith("#"):
            pids += [int(pid) for pid in re.findall(r"Pid +(\d+)", line)]
        self.assertEqual(len(pids), ranks)
        return process, pids

    @unittest.skipIf(len(os.sched_getaffinity(0)) < 2, "needs two cores")
    def test_ranks_get_a_core_each(self):
        _, pids = self.start_endless(2)
        first, second = (os.sched_getaffinity(pid) for pid in pids)
        self.assertEqual((len(first), len(second), first & second), (1, 1, set()))

    def test_nothing_outlives_a_signal(self):
        for number, status in ((signal.SIGTERM, 143), (signal.SIGKILL, -9)):
            process, pids = self.start_endless(3)
            process.send_signal(number)
            self.finish(process, status)
            self.eventually(lambda pids=pids: not any(map(is_running, pids)))


class Groups(BenchTest):
    def test_each_operator_and_the_mask(self):
        for variables, groups in (
            ({"NCCL_TESTS_SPLIT": "AND 0x1"}, [0, 1, 0]),
            ({"NCCL_TESTS_SPLIT": "|0b10"}, [2, 3, 2]),
            ({"NCCL_TESTS_SPLIT": "mod 3"}, [0, 1, 2]),
            ({"NCCL_TESTS_SPLIT": "/ 2"}, [0, 0, 1]),
            ({"NCCL_TESTS_SPLIT_MASK": "a", "NCCL_TESTS_SPLIT": "MOD 2"}, [0, 0, 2]),
        ):
            with self.subTest(variables):
                out = self.tutti("bench", "all_gather", "--ranks", 3, *SMALL, **variables).stdout
                self.assertEqual([int(group) for group in re.findall(r"Rank +\d Group +(\d) ", out)], groups)
                self.assertEqual(int(table(out)[0][1]), 1024 // groups.count(groups[0]))

    def test_unequal_groups_of_threads_stay_in_step(self):
        flags = ("gather", "--ranks", 3, "-t", 2, "-p", 1, "-r", "all", "-z", 1, "-b", 96, "-e", 96, "-n", 12)
        flags += ("--taper", 48, "--vs", DROP_IN, "--repeats", 1, "--plot", "plot.svg")
        result = self.tutti("bench", "--json", *flags, NCCL_TESTS_SPLIT="DIV 2", NCCL_DEBUG="INFO")
        report = json.loads(result.stdout)
        self.assertEqual([rank["group"] for rank in report["ranks"]], [0, 0, 0, 0, 1, 1])
        self.assert_right(report, 2)
        for size in 4, 2:
            ranks = re.findall(rf"rank (\d) nRanks {size} ", result.stderr)
            self.assertEqual(sorted(ranks), [str(rank) for rank in range(size) for _ in "ab"])
        self.assertIn("gather, 4 ranks", (self.folder / "plot.svg").read_text())

    def test_wrong_results_of_every_group_count(self):
        flags = ("--ranks", 4, *SMALL, "--vs", FAULTY_NCCL, "--repeats", 1)
        result = self.tutti("bench", *flags, status=1, FAULT="bit", NCCL_TESTS_SPLIT_MASK="0x1")
        self.assertIn("# Out of bounds values : 4 FAILED", result.stdout)
        self.assertEqual(sorted(re.findall(r"first wrong result on rank (\d)", result.stderr)), ["2", "3"])


@needs_stand_in
class Gpus(BenchTest):
    def test_the_first_gpu_the_default_stream_and_memory(self):
        flags = ("-g", 2, "-b", 8, "-e", "8M", "-i", "8M", *QUICK, "-y", 1, "-M", 1, "-J", "out.json")
        variables = {"NCCL_TESTS_DEVICE": 3, "NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "COLL", **ON_STAND_IN}
        out = self.tutti("bench", *flags, **variables).stdout
        report = json.loads((self.folder / "out.json").read_text())
        self.assert_right(report, 1)
        self.assertEqual([rank["device"] for rank in report["ranks"]], [3, 4])
        self.assertEqual(set(re.findall(r"AllReduce: opCount .* stream (\S+)", out)), {"(nil)"})
        self.assertGreaterEqual(report["memory"]["initialization"], report["libraries"][0]["memory_per_rank"])
        self.assertRegex(
            out,
            r"\n# GPU memory usage     : Initialization [\d.]+ MB \| User-Allocated 16.0 MB \| Collective 0.00 B "
            r"\| Total  [\d.]+ MB\n",
        )

    def test_cpu_time_ends_before_the_work(self):
        report = self.bench("-g", 2, "-b", "1M", "-e", "1M", *QUICK, "-C", 1, "-G", 2, **ON_STAND_IN)
        result = report["results"][0]["in_place"]
        self.assertLess(result["cpu_time_us"], result["time_us"])

    def test_refusals(self):
        message = self.tutti("bench", "-g", 1, status=2, NCCL_TESTS_DEVICE=8, **ON_STAND_IN).stderr
        self.assertRegex(message, "NCCL_TESTS_DEVICE .* 0 to 7, not '8'")
        self.assertIn("--stream_null", self.tutti("bench", "-g", 9, "-y", 1, status=2, **ON_STAND_IN).stderr)


class Versus(BenchTest):
    def faulty(self, fault, *flags, status=1):
        flags = ("--ranks", 2, *SMALL, "--vs", FAULTY_NCCL, "--repeats", 1, *flags)
        return self.tutti("bench", *flags, status=status, FAULT=fault)

    def test_speedups_and_their_mean(self):
        flags = ("-t", 1, "-b", "1K", "-e", "16K", "-f", 16, *QUICK, "--vs", FAULTY_NCCL)
        report = self.bench(*flags, FAULT="slow")
        self.assertEqual((report["settings"]["repeats"], report["libraries"][1]["version"]), (5, "2.18.5"))
        for place in ("out_of_place", "in_place"):
            results = [row[place] for row in report["results"]]
            self.assertTrue(all(result["vs"]["time_us"] >= 20000 for result in results))
            ratios = [result["vs"]["time_us"] / result["time_us"] for result in results]
            self.assertAlmostEqual(results[0]["speedup"] / ratios[0], 1, places=3)
            self.assertAlmostEqual(report["speedup"][place] / math.sqrt(math.prod(ratios)), 1, places=3)

    def test_one_wrong_bit_at_the_end_of_a_large_buffer(self):
        result = self.faulty("bit", "-b", "9M", "-e", "9M")
        self.assertRegex(result.stderr, rf"NCCL's first wrong result on rank 1 .* element {(9 << 18) - 1} is")
        self.assertRegex(result.stdout, r"\n# Out of bounds values : 2 FAILED\n(.*\n)# Speed-up")
        row = next(row for row in table(result.stdout) if row[0].isdigit())
        self.assertEqual([row[8], row[12], row[15], row[18]], ["0", "0", "1", "1"])

    def test_each_kind_of_fault_shows_in_every_type(self):
        for fault, least in (("short", 2), ("shift", 256), ("stale", 256), ("missing", 256)):
            with self.subTest(fault):
                report = json.loads(self.faulty(fault, "-d", "all", "--json").stdout)
                wrong = [row["out_of_place"]["vs"]["wrong"] for row in report["results"]]
                self.assertGreaterEqual(min(wrong), least)
                self.assertFalse(report["ok"])

    def test_failures_end_the_run(self):
        self.assertIn("ncclAllReduce", self.faulty("error").stderr)
        self.assertIn("NCCL failed on rank", self.faulty("async").stderr)
        self.assertIn("has no ncclMemAlloc", self.faulty("", "-R", 1).stderr)
        self.assertIn("1 s of -T", self.faulty("hang", "--ranks", 1, "-T", 1).stderr)

    def test_a_limit_on_the_size_of_files_is_named(self):
        self.program = "sh"
        errors = self.tutti("-c", 'ulimit -f 100; exec "$0" bench --ranks 2', TUTTI, status=1).stderr
        self.assertIn("more than ulimit -f allows", errors)

    def test_a_crash_ends_the_run(self):
        process = self.start("bench", "--ranks", 3, *SMALL, "--vs", FAULTY_NCCL, FAULT="crash")
        _, err = process.communicate(timeout=120)
        self.assertNotEqual(process.returncode, 0)
        self.assertIn("rank 2", err)

    def test_an_old_library_gets_sends_and_receives(self):
        for name in ("alltoall", "gather", "scatter"):
            report = self.bench(name, "--ranks", 3, "-r", 1, *SMALL, "--vs", FAULTY_NCCL, "--repeats", 1)
            self.assertEqual(report["results"][0]["out_of_place"]["vs"]["wrong"], 0)


class Plots(BenchTest):
    def setUp(self):
        super().setUp()
        flags = ("-t", 2, "-b", 0, "-e", "64K", "-f", 16, "-d", "int8", *QUICK, "--vs", DROP_IN, "--repeats", 1)
        self.report = self.bench(*flags, "-N", 2, "--plot", "first.svg")

    def redraw(self, text, status=0):
        (self.folder / "in.json").write_text(text)
        return self.tutti("bench", "--from", "in.json", "--plot", "again.svg", status=status).stderr

    def test_it_is_drawn_again_from_json_as_windows_saves_it(self):
        self.redraw("\ufeff" + json.dumps(self.report, indent=1).replace("\n", "\r\n"))
        self.assertEqual((self.folder / "again.svg").read_text(), (self.folder / "first.svg").read_text())

    def test_it_is_drawn_from_json_that_names_no_groups(self):
        for rank in self.report["ranks"]:
            del rank["group"]
        del self.report["settings"]["stream_null"]
        self.redraw(json.dumps(self.report))
        self.assertEqual((self.folder / "again.svg").read_text(), (self.folder / "first.svg").read_text())

    def test_points_lie_where_their_figures_say_and_text_stays_text(self):
        self.report["ranks"][0]["device_name"] = "<b>&\x01"
        for n, row in enumerate(self.report["results"][1:6]):
            row["out_of_place"].update(time_us=10**n, busbw=n)
            row["out_of_place"]["vs"].update(time_us=10, busbw=4)
        self.redraw(json.dumps(self.report))
        svg = ElementTree.parse(self.folder / "again.svg")
        texts = [element.text for element in svg.findall("{*}text")]
        self.assertLessEqual({"all_reduce, 2 ranks on <b>&?", "1 B", "10000"}, set(texts))
        lines = [
            [tuple(map(float, xy.split(","))) for xy in line.get("points").split()]
            for line in svg.findall("{*}polyline")
        ]
        their_time, time, their_bandwidth, bandwidth = lines[2:]
        for line in time, bandwidth:
            steps = {(round(b[0] - a[0]), round(b[1] - a[1])) for a, b in itertools.pairwise(line)}
            self.assertEqual((len(line), len(steps)), (5, 1))
            self.assertLess(steps.pop()[1], 0)
        self.assertEqual(
            ({y for _, y in their_time}, {y for _, y in their_bandwidth}), ({time[1][1]}, {bandwidth[4][1]})
        )

    def test_faulty_json_leaves_the_picture_alone(self):
        (self.folder / "again.svg").write_text("precious")
        for text, words in (
            ("# a table", "not JSON"),
            ("[]", "'version' is missing"),
            (json.dumps({**self.report, "version": 2}), "of version 2"),
            (json.dumps({**self.report, "results": self.report["results"][:1]}), "nothing to plot"),
            (json.dumps({**self.report, "ranks": []}), "'device_name' is missing"),
            (json.dumps(self.report).replace('"size": 16,', '"size": -1e300,'), "'size' is -1e+300"),
        ):
            self.assertIn(words, self.redraw(text, status=1))
        self.assertEqual((self.folder / "again.svg").read_text(), "precious")


class Usage(CommandTest):
    def test_refusals_name_the_flag_the_value_and_what_is_accepted(self):
        for flags, words in (
            ("-b 12x", ("-b", "--minbytes", "'12x'", "1K")),
            ("-e nan", ("--maxbytes", "'nan'")),
            ("-e -1", ("--maxbytes", "'-1'")),
            ("-b 2K -e 1K", ("2048", "1024")),
            ("-i 0", ("--stepbytes",)),
            ("-n 0", ("--iters", "'0'", "from 1")),
            ("-z 4", ("--blocking", "'4'", "0 to 3")),
            ("--ranks 99999999999999999999", ("--ranks", "1 to 1024")),
            ("-d quad", ("--datatype", "'quad'", "bfloat16")),
            ("-o nand", ("--op", "'nand'", "mulsum")),
            ("-o xor", ("--op", "'xor'", "--datatype", "integer")),
            ("reduce --ranks 2 -r 2", ("--root", "'2'", "0 to 1")),
            ("hypercube -t 3", ("power of two", "3")),
            ("allsum", ("'allsum'", "reduce_scatter")),
            ("reduce gather", ("'reduce'", "'gather'")),
            ("--ranks 2 --hosts 3", ("--hosts", "3", "only 2")),
            ("-t 1 --plot absent/a.svg", ("--plot", "absent/a.svg")),
            ("--from a.json --plot a.json", ("--plot", "SVG", ".json")),
            ("--from a.json", ("--from", "--plot")),
            ("--from absent.json --plot a.svg", ("--from", "absent.json")),
            ("-x 2", ("--cta_policy", "'2'", "only 0")),
            ("-D 1", ("--device_implementation", "device API")),
            ("-V 8", ("--device_cta_count", "NCCL_MAX_CTAS")),
            ("-I 1", ("--per_iter_timing", "TUTTI_TRACE")),
            ("-K 3", ("--per_iter_skip", "'3'")),
            ("-y 1 -G 2", ("--stream_null", "--cudagraph")),
            ("-Q", ("-Q",)),
            ("--quick", ("--quick",)),
            ("--json=1", ("--json=1",)),
            ("-n", ("-n", "needs a value")),
            ("-N 0 --json", ("--run_cycles",)),
            ("--vs absent.so", ("--vs", "'absent.so'")),
            ("-t 1 --vs .", ("--vs", "libnccl.so.2")),
            ("-t 1 -J absent/out.json", ("--output_file", "absent/out.json")),
            ("-g 256 -e 1024G", ("--maxbytes", "GiB")),
        ):
            with self.subTest(flags):
                message = self.tutti("bench", *flags.split(), status=2).stderr
                self.assertEqual(len(message.splitlines()), 1, message)
                for word in words:
                    self.assertIn(word, message)

    def test_variables_of_nccl_tests_are_refused_by_name(self):
        for name, value in (
            ("SPLIT", "MOD 0"),
            ("SPLIT", "XOR 1"),
            ("SPLIT", "AND"),
            ("SPLIT", "DIV -2"),
            ("SPLIT_MASK", "0xg"),
            ("DEVICE", "1.5"),
            ("MIN_BW", "fast"),
            ("ALLTOALLV_SPREAD", "2"),
            ("ALLTOALLV_PRINT_SUMMARY", "1"),
            ("ALLTOALLV_MATRIX_FILE", "traffic.txt"),
            ("ALLTOALLV_MATRIX_SCALE", "2"),
        ):
            with self.subTest(name=name, value=value):
                result = self.tutti("bench", "alltoallv", *SMALL, status=2, **{f"NCCL_TESTS_{name}": value})
                self.assertIn(f"NCCL_TESTS_{name} ", result.stderr)

    def test_every_flag_of_nccl_tests_is_taken_with_its_default(self):
        defaults = (
            "-t 1 -g 1 -b 8 -e 8 -i 1M -f 1 -n 20 -m 1 -w 1 -N 1 -p 0 -c 1 -o sum -d float -r 0 -z 0 -y 0 -T 0 -G 0 "
            "-C 0 -S 0 -J out.json -a 1 -R 0 -x 0 -D 0 -V 16 -M 0 -u 0 -I 0 -K 0"
        )
        self.assertEqual([len(row) for row in table(self.tutti("bench", *defaults.split()).stdout)], [13])

    def test_help_and_version(self):
        self.assertRegex(self.tutti("--version").stdout, r"^tutti \d+\.\d+\.\d+\n$")
        self.assertRegex(self.tutti("--help").stdout, r"(?s)bench.*run")
        self.assertIn("--minbytes", self.tutti("bench", "-h").stdout)
        self.assertIn("--grace", self.tutti("run", "--help").stdout)
        self.assertIn("'bunch'", self.tutti("bunch", status=2).stderr)
        self.assertIn("Usage", self.tutti(status=2).stderr)
