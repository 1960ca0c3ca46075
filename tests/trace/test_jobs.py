"""What real jobs record."""

import os
import resource
import signal
import unittest

from acting import GPU, JobTest, needs_gpu, pick
from harness import BUILD

PROFILER = BUILD / "tests/trace/libtrace_profiler.so"
SCRIPT = "*:sum:100 *:sum:200000 *:broadcast:1 *:group:3 0:send:1 1:recv:0"


class Traces(JobTest):
    def traced(self, ranks, script, hosts=1, **variables):
        self.finish(self.act(ranks, script, hosts, TUTTI_TRACE="trace", **variables))
        return self.read_trace("--teams", "all")

    def assert_script(self, summary, spans):
        self.assertEqual(summary["missing"], [])
        self.assert_nested(spans)
        for rank, message in enumerate(("send", "recv")):
            self.assertEqual(
                pick(spans, "name", "count", "type", "calls", rank=rank, cat="call"),
                [
                    ("all_reduce", 100, "float32", 1),
                    ("all_reduce", 200000, "float32", 1),
                    ("broadcast", 5, "bfloat16", 1),
                    ("group", 4, "int32", 3),
                    (message, None, "int64", 1),
                ],
            )
            self.assertEqual(pick(spans, "bytes", "peer", rank=rank, cat="call", name=message), [(80, 1 - rank)])
            self.assertEqual(
                set(pick(spans, "collective", "name", "op", "root", rank=rank, cat="kernel")),
                {(1, "all_reduce", "sum", None), (2, "all_reduce", "sum", None), (3, "broadcast", None, 1)}
                | {(number, "all_reduce", "max", None) for number in (4, 5, 6)}
                | {(None, "messages", None, None)},
            )
            self.assertLessEqual({"push", "fold", "wait", "move"}, set(pick(spans, "name", rank=rank, cat="step")))
        for number in (1, 2):
            self.assertLess(
                max(pick(spans, "ts", collective=number, track="team 0")), max(pick(spans, "end", collective=number))
            )
        self.assertEqual(sum(call["calls"] for call in summary["communicators"][0]["calls"]), 7)

    def test_calls_and_steps(self):
        summary, spans = self.traced(2, SCRIPT, NAME='<a "b"\\\n>')
        self.assert_script(summary, spans)
        self.assertEqual(summary["communicators"][0]["name"], '<a "b"\\?>')
        text = self.tutti("trace", "trace").stdout
        self.assertRegex(text, r"all_reduce +200000 float32 +mesh-\w+-staged +1 ")
        self.assertRegex(text, r"Inside the kernels: .*fold \d+%")

    @needs_gpu
    def test_calls_and_steps_on_a_gpu(self):
        summary, spans = self.traced(2, SCRIPT, **GPU)
        self.assert_script(summary, spans)
        # A reading of the clock is never early, so neither is a kernel; a clock may drift between readings.
        made, ran = pick(spans, "ts", rank=0, cat="call")[0], pick(spans, "ts", rank=0, collective=1)[0]
        self.assertTrue(-100 < ran - made < 60e6, (made, ran))

    @needs_gpu
    def test_the_steps_of_an_odd_count_on_a_gpu(self):
        _, spans = self.traced(3, "*:sum:200001", **GPU)
        self.assertLessEqual({"push", "fold", "wait"}, set(pick(spans, "name", rank=2, cat="step")))

    @needs_gpu
    def test_replays_and_an_exit_without_a_destroy(self):
        summary, spans = self.traced(2, "*:replay:3 *:exit", **GPU)
        self.assertEqual(pick(spans, "name", "captured", rank=0, cat="call"), [("all_reduce", True), ("barrier", True)])
        self.assertEqual(pick(spans, "name", rank=0, cat="kernel", track="team 0"), ["all_reduce", "barrier"] * 3)
        self.assertRegex(" ".join(summary["missing"]), "rank 0, rank 1 never closed the trace")

    def test_only_their_owner_may_read_the_files_whatever_the_umask(self):
        self.addCleanup(os.umask, os.umask(0))
        precious = self.folder / "precious"
        precious.write_text("mine")
        (self.folder / "trace").mkdir()
        (self.folder / "trace/trace.json").symlink_to(precious)
        self.traced(2, "*:sum:1")
        self.assertEqual([path.lstat().st_mode & 0o777 for path in (self.folder / "trace").iterdir()], [0o600] * 3)
        self.assertEqual(precious.read_text(), "mine")

    def test_a_plan(self):
        _, spans = self.traced(3, "*:sum:200000", NCCL_ALGO="ring", NCCL_PROTO="simple")
        self.assertEqual(set(pick(spans, "algorithm", cat="kernel")), {"ring-staged"})
        self.assertGreaterEqual(len(set(pick(spans, "round", name="move"))), 4)

    def test_the_proxy(self):
        summary, spans = self.traced(2, "0:send:1 1:recv:0 *:sum:200000", hosts=2)
        self.assert_nested(spans)
        self.assertEqual(set(pick(spans, "rank", "peer", cat="proxy", name="send")), {(0, 1), (1, 0)})
        sent = next(work for work in summary["communicators"][0]["proxy"] if work["name"] == "send")
        self.assertGreaterEqual(sent["bytes"], 2 * 800000)

    def test_port_channels_with_no_call(self):
        self.tutti("run", "-n", 2, BUILD / "bin/kernel_tiles_cpu", TUTTI_TRACE="trace")
        self.assertRegex(self.tutti("trace", "trace").stdout, r"no finished call\n  Proxies, copy: \d+ times")

    def test_threads_under_npkit_s_name_in_a_new_folder(self):
        self.tutti("bench", "-t", 3, "-b", "1K", "-e", "1K", "-n", 1, NPKIT_DUMP_DIR="a/b c/")
        summary, _ = self.read_trace(folder="a/b c")
        ranks = next(each["ranks"] for each in summary["communicators"] if each["name"] == "bench")
        self.assertEqual([(rank["rank"], rank["calls"]) for rank in ranks], [(0, 8), (1, 8), (2, 8)])
        self.assertEqual(len({rank["pid"] for rank in ranks}), 1)

    def assert_keeps_the_latest(self, **variables):
        summary, spans = self.traced(2, " *:sum:1" * 100, TUTTI_TRACE_EVENTS=30, **variables)
        kept = pick(spans, "collective", rank=0, cat="kernel", track="team 0")
        self.assertEqual(kept, list(range(101 - len(kept), 101)))
        # A call has 3 records on the host's track and on the team's, and its steps too on the track of those.
        self.assertEqual(len(kept), 10)
        (communicator,) = summary["communicators"]
        self.assertEqual(communicator["dropped_collectives"], 90)
        self.assertGreater(communicator["ranks"][0]["dropped"], 3 * 3 * 90)
        top = self.tutti("trace", "trace").stdout.splitlines()[:3]
        self.assertEqual(top[0], "Missing:")
        self.assertRegex(top[1], "the oldest 1080 records were dropped; TUTTI_TRACE_EVENTS.* its first 90 collectives")

    def test_steps_push_out_no_call(self):
        summary, spans = self.traced(2, "*:sum:1 *:sum:262144 " * 4, TUTTI_TRACE_EVENTS=32)
        self.assertEqual(pick(spans, "collective", rank=0, cat="kernel", track="team 0"), list(range(1, 9)))
        self.assertEqual([call["calls"] for call in summary["communicators"][0]["calls"]], [4, 4])
        (missing,) = summary["missing"]
        self.assertIn("records of steps were dropped", missing)

    def test_a_full_ring_keeps_the_latest_and_counts_the_rest(self):
        self.assert_keeps_the_latest()

    @needs_gpu
    def test_a_full_ring_on_a_gpu(self):
        self.assert_keeps_the_latest(**GPU)

    def test_who_kept_the_others_waiting(self):
        job = self.act(3, "1:hold *:sum:100", TUTTI_TRACE="trace")
        self.await_states([[1], "idle", [1]])
        self.release()
        self.finish(job)
        communicator = self.read_trace()[0]["communicators"][0]
        self.assertEqual((communicator["straggler"], [rank["last"] for rank in communicator["ranks"]]), (1, [0, 1, 0]))
        self.assertIn("The others waited longest for rank 1", self.tutti("trace", "trace").stdout)

    def test_what_a_killed_job_left(self):
        job = self.act(3, "*:sum:1 2:hold *:sum:2", TUTTI_TRACE="trace")
        self.await_states([[2], [2], "idle"])
        self.signal_all(signal.SIGSTOP)
        self.signal_all(signal.SIGKILL)
        self.finish(job, 137)
        summary, spans = self.read_trace()
        self.assertEqual(pick(spans, "collective", "finished", rank=1, cat="kernel"), [(1, True), (2, False)])
        self.assertEqual(len(summary["missing"]), 2)
        self.assertRegex(summary["missing"][0], "rank 0, rank 1 never finished collective 2, all_reduce; rank 2 never")
        self.assertRegex(summary["missing"][1], "rank 0, rank 1, rank 2 never closed the trace")

    def test_a_failure_s_cause_is_kept(self):
        self.finish(self.act(2, "0:recv:1 1:exit", TUTTI_TRACE="trace"), 3)
        missing = " ".join(self.read_trace()[0]["missing"])
        self.assertRegex(missing, "rank 0 never finished its last sends or receives.*rank 0 failed: rank 1 exited")

    def test_a_failure_s_cause_needs_no_destroy(self):
        self.finish(self.act(2, "*:careless 0:sum:4 1:sum:5", TUTTI_TRACE="trace"), 3)
        missing = " ".join(self.read_trace()[0]["missing"])
        self.assertRegex(missing, r"rank 0, rank 1 never closed the trace.*rank \d failed: .*the calls differ")

    def test_a_folder_that_cannot_be_made_costs_only_the_trace(self):
        (self.folder / "trace").touch()
        result = self.finish(self.act(2, "*:sum:1", TUTTI_TRACE="trace/inner"))
        self.assertRegex(result.stderr, r"rank 1 goes on without a trace .*trace/inner/.*: Not a directory")

    def test_a_limit_on_a_file_s_size_costs_only_the_trace(self):
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        self.addCleanup(resource.setrlimit, resource.RLIMIT_FSIZE, before)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 29, before[1]))  # shared memory has to fit too
        result = self.finish(self.act(2, "*:sum:1", TUTTI_TRACE="trace", TUTTI_TRACE_EVENTS=1 << 24))
        self.assertRegex(result.stderr, r"rank 1 goes on without a trace .*may have 536870912: raise ulimit -f")
        self.assertEqual(list(self.folder.glob("trace/*")), [])

    def test_off_leaves_nothing(self):
        self.finish(self.act(2, "*:sum:1"))
        self.assertEqual(list(self.folder.iterdir()), [])

    @unittest.skipUnless(PROFILER.exists(), "NVTX's headers were not found")
    def test_nvtx_ranges(self):
        out = self.finish(self.act(1, "*:sum:3 *:group:2", NVTX_INJECTION64_PATH=PROFILER)).stdout
        self.assertEqual(
            out.splitlines(),
            [
                "push Tutti: all_reduce(count 3, float32, sum)",
                "pop Tutti",
                "push Tutti: all_reduce(count 4, int32, max) and 1 more",
                "pop Tutti",
            ],
        )
