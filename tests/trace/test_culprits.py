"""Whom real jobs blame: in errors, in warnings and in tutti status."""

import json
import random
import re
import unittest

from acting import GPU, HAS_GPU, REAL_GPU, JobTest, needs_gpu, read_line
from harness import BUILD

GRID = "*:split:1 *:split:2 "  # communicator 1 has ranks 0 and 1, or 2 and 3; communicator 2 has the even or the odd
OPPOSITE = "*:join *:join *:ahead:1 0:use:0 1:use:1 *:sum:1 0:use:1 1:use:0 *:sum:1 *:ahead:0"


def await_warning(job, words):
    """Returns the first line of the job's stderr that has them, or "" if the job ends without one."""
    return next((line for line in job.stderr if words in line), "")


class Culprits(JobTest):
    def await_job(self, condition, pids=None):
        jobs = []

        def holds():
            jobs[:] = json.loads(self.tutti("status", "--json", *(pids or self.pids)).stdout)["jobs"]
            return len(jobs) == 1 and condition(jobs[0])

        self.eventually(holds)
        return jobs[0]

    def await_verdict(self, words, pids=None):
        return self.await_job(lambda job: words in job["verdict"]["text"], pids)

    def start_grid(self, script, hosts=1, **variables):
        """Returns once a process can be asked."""
        job = self.act(4, GRID + script, hosts, **variables)
        self.eventually(lambda: self.start("status", self.pids[0]).wait() == 0)
        return job

    def test_a_stalled_rank_is_found_from_another_host_with_no_common_communicator(self):
        job = self.start_grid("*:use:1 *:sum:7 *:drop:0 3:hold *:sum:1 *:use:2 *:sum:2", hosts=4)
        wanted = (
            rf"^rank 3 of the job \(\S+, process {self.pids[3]}\) waits for nobody, and has not made the call; "
            r'its last call was collective 1, all_reduce\(count 7, float32, sum\), on "axis 1"$'
        )
        self.await_job(
            lambda job: (
                (len(job["communicators"]), job["verdict"]["waiting_ranks"]) == (4, 3)
                and [rank["pid"] for rank in job["ranks"]] == self.pids
            ),
            self.pids[:1],
        )
        links = ['rank 0 waits for rank 2 on "axis 2"', 'rank 2 waits for rank 3 on "axis 1"']
        self.await_job(
            lambda job: (
                re.search(wanted, job["verdict"]["text"])
                and [link.split(", in ")[0] for link in job["verdict"]["links"]] == links
            ),
            self.pids[:1],
        )
        self.stop(3)
        self.await_verdict(f"process {self.pids[3]}) is stopped", self.pids[:1])
        job.terminate()

    def test_a_rank_in_a_split_that_the_other_does_not_make(self):
        job = self.act(2, "0:split:1 1:sum:1")
        self.eventually(lambda: self.start("status", self.pids[0]).wait() == 0)
        self.await_verdict(f"process {self.pids[0]}) is making another communicator")
        job.terminate()

    def test_a_timeout_names_a_rank_of_another_communicator(self):
        """On a slow machine init or the survey may outlast a short timeout, so longer ones follow."""
        script = GRID + "*:linger 1:hold 3:hold 2:use:1 2:sum:1 0:sum:2"
        for timeout in 1.5, 6, 24:
            job = self.act(4, script, TUTTI_TIMEOUT=timeout)
            wanted = rf"rank 3 of the job \(\S+, process {self.pids[3]}\) waits for nobody.*rank 0 waits for rank 2"
            error = await_warning(job, "axis 2: rank 0 ")
            job.terminate()
            if re.search(wanted, error):
                break
        self.assertRegex(error, wanted)

    def test_sends_that_wait_for_the_network_are_no_deadlock(self):
        plugin = {"NCCL_NET_PLUGIN": BUILD / "lib/net-plugins/libnccl-net-v12.so", "TUTTI_TEST_PLUGIN": "stalls"}
        job = self.act(2, "*:hold 0:send:1 1:send:0 0:recv:1 1:recv:0", 2, **plugin)
        self.await_states(["idle", "idle"])
        (self.folder / "stall").touch()
        self.release()
        self.await_verdict("wait for data to move")
        (self.folder / "stall").unlink()
        self.finish(job)

    def test_deadlocks_fail_with_each_link(self):
        """The jobs run side by side."""
        pair = [f"rank {rank} waits for rank {1 - rank}" for rank in range(2)]
        sends = [link + r" on .*, in send\(" for link in pair]
        ring = [rf'rank {rank} waits for rank {(rank + 1) % 3} on "ring", in recv\(' for rank in range(3)]
        cases = [
            (self.act(2, " 0:send:1 1:send:0" * 100), sends),
            (self.act(2, " 0:send:1 1:send:0" * 100, 2), sends),
            (self.act(3, "0:send:1 1:recv:0 0:recv:1 1:recv:2 2:recv:0", 2, NAME="ring"), ring),
        ]
        if HAS_GPU:
            cases += [
                (self.act(2, "*:ahead:1 0:recv:1 1:recv:0 0:send:1 1:send:0 *:ahead:0", **GPU), pair),
                (self.act(2, OPPOSITE, **GPU), [link + ", whose stream is held up" for link in pair]),
            ]
        for job, links in cases:
            out = self.finish(job, 3).stdout
            self.assertRegex(out, f"failed: .*a deadlock of {len(links)} waits, which nothing can break")
            for link in links:
                self.assertRegex(out, link)

    @needs_gpu
    @unittest.skipIf(REAL_GPU, "the other work is the stand-in's")
    def test_a_call_that_is_not_made_and_then_one_that_is_queued(self):
        job = self.act(2, "*:sum:1 1:ahead:1 1:work:1 1:hold:0 *:sum:2 1:ahead:0", **GPU)
        self.eventually(lambda: self.start("status", self.pids[0]).wait() == 0)
        self.await_verdict("waits for nobody, and has not made the call")
        self.release(0)
        self.await_verdict("has made the call, but its kernel is queued behind other work")
        self.release(1)
        self.finish(job)

    def start_correct_jobs(self):
        """All ranks keep to one order of the job's calls, except that small sends may cross."""
        jobs = []
        for seed, variables in enumerate([{}, GPU if HAS_GPU else {}] * 2):
            dice, script = random.Random(seed), ["*:join *:join *:ahead:1"]
            for step in range(30):
                a, b = dice.sample(range(3), 2)
                crossed = f"{a}:send:{b} {b}:send:{a} {a}:recv:{b} {b}:recv:{a}"
                script += [f"{a}:sleep:1500"] * (step == 10 + seed) + [f"*:use:{dice.randrange(2)}"]
                script.append(dice.choice(["*:sum:3", f"{a}:send:{b} {b}:recv:{a}", f"*:broadcast:{a}", crossed]))
            jobs.append(self.act(3, " ".join([*script, "*:ahead:0"]), 1 + seed // 2, **variables))
        return jobs

    def test_correct_jobs_that_are_slow_oddly_ordered_or_threaded_do_not_fail(self):
        jobs = self.start_correct_jobs()
        threaded = self.act(2, "*:join *:join 0:helper:1 0:use:0 *:sum:1 1:use:0 1:sum:1")
        self.assertIn("2 waits, which only another thread", await_warning(threaded, "is held up by a deadlock"))
        self.assertEqual(self.await_verdict("a deadlock")["verdict"]["kind"], "possible_deadlock")
        self.release()
        self.finish(threaded)
        for job in jobs:
            self.assertNotIn("deadlock", self.finish(job).stderr)

    def test_a_slow_rank_is_named_and_watched(self):
        job = self.start_grid("2:train:200 *:train:20", hosts=2)
        watch = self.start("status", "--watch", self.pids[0])
        self.await_job(lambda job: [rank["slow"] for rank in job["ranks"]] == [False, False, True, False])
        for _ in range(2):
            while not (line := read_line(watch)).startswith(b"Verdict: "):
                self.assertTrue(line)
        job.terminate()
