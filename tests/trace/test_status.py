"""tutti status. It is given the test's own processes, or runs in a network namespace that holds only those."""

import json
import os
import re
import signal
import socket
import subprocess
import unittest
from pathlib import Path

from acting import ACTOR, GPU, JobTest, needs_gpu
from harness import TUTTI

SUM = "all_reduce(count {}, float32, sum)".format
HAS_NAMESPACES = subprocess.run(["sh", "-c", "unshare -rn true"], capture_output=True, check=False).returncode == 0


def ranks_of(report):
    (communicator,) = report["communicators"]
    return communicator["ranks"]


class Status(JobTest):
    def assert_shows_a_late_rank(self, **variables):
        job = self.act(3, "*:sum:1 0:send:1 1:recv:0 *:sum:2 2:hold *:sum:200000", NAME='a"\x1b', **variables)
        report = self.await_states([[2], [2], "idle"])
        ranks = ranks_of(report)
        self.assertEqual([rank["pid"] for rank in ranks], self.pids)
        self.assertEqual([rank["call"] for rank in ranks], [f"collective 3, {SUM(200000)}"] * 2 + [None])
        self.assertEqual(ranks[2]["last_calls"], [f"collective 2, {SUM(2)}", f"collective 1, {SUM(1)}"])
        self.assertEqual(ranks[1]["last_calls"][2], "recv(count 10, int64) from rank 0")
        self.assertEqual((report["communicators"][0]["name"], report["silent"]), ('a"?', []))
        wanted = rf"rank 1 \(\S+, process {self.pids[1]}\) has waited [\d.]+ s for rank 2 in collective 3, all_reduce"
        self.eventually(lambda: re.search(wanted, self.tutti("status", "--all", *self.pids).stdout))
        self.release()
        self.finish(job)

    def test_a_late_rank(self):
        self.assert_shows_a_late_rank()

    @needs_gpu
    def test_a_late_rank_on_a_gpu(self):
        self.assert_shows_a_late_rank(**GPU)

    @needs_gpu
    def test_graph_replays(self):
        job = self.act(2, "*:replay:40 1:hold *:replay:1", **GPU)

        def ask():
            return ranks_of(self.await_states([[1], "idle"]))

        # The ranks answer at different moments, so only the next report is sure to find both at rest.
        self.eventually(lambda: ask()[0]["call"] == f"collective 81, {SUM(7)}")
        waiting, idle = ask()
        calls = [f"collective {number}, {SUM(7) if number % 2 else 'barrier'}" for number in range(81, 72, -1)]
        self.assertEqual((waiting["last_calls"], idle["last_calls"]), (calls[:8], calls[1:]))
        self.release()
        self.finish(job)

    def test_a_wait_that_has_ended_is_not_shown(self):
        job = self.act(2, "1:hold:0 *:sum:1 *:hold:1")
        self.await_states([[1], "idle"])
        self.release(0)
        self.await_states(["idle", "idle"])
        self.release(1)
        self.finish(job)

    def test_a_receive_that_waits_and_a_rank_that_is_gone(self):
        self.act(3, "*:sum:1 0:recv:1 1:hold")
        ranks = ranks_of(self.await_states([[1], "idle", "gone"]))
        self.assertEqual(ranks[0]["call"], "recv(count 10, int64) from rank 1")
        self.assertEqual(ranks[2]["summary"], "destroyed its communicator")

    def test_a_stopped_rank(self):
        job = self.act(2, "1:hold *:sum:1")
        self.await_states([[1], "idle"])
        self.stop(1)
        report = self.await_states([[1], "stopped"], flags=("--timeout", 3600))
        self.assertEqual(report["silent"], [{"pid": self.pids[1], "summary": "is stopped"}])
        self.assertIn("rank 1 is stopped", ranks_of(report)[0]["summary"])
        os.kill(self.pids[1], signal.SIGCONT)
        self.release()
        self.finish(job)

    @unittest.skipUnless(os.geteuid() == 0, "only root can play another user")
    def test_another_user_gets_no_answer(self):
        job = self.act(2, "*:sum:1 *:hold")
        self.await_states(["idle", "idle"])
        prefix = f"@tutti-status/0/{self.pids[0]}/"
        name = next(word for word in Path("/proc/net/unix").read_text().split() if word.startswith(prefix))
        answers = []
        for user in 0, 12345:
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
                os.seteuid(user)
                try:
                    connection.connect("\0" + name[1:])
                    connection.send((1).to_bytes(16, "little"))
                    answers.append(bool(connection.recv(4096)))
                except (BrokenPipeError, ConnectionResetError):
                    answers.append(False)
                finally:
                    os.seteuid(0)
        self.assertEqual(answers, [True, False])
        self.release()
        self.finish(job)

    def test_a_process_that_never_answers_and_one_of_another_release(self):
        listeners = [socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) for _ in range(2)]
        for number, listener in enumerate(listeners):
            self.addCleanup(listener.close)
            listener.bind(f"\0tutti-status/{os.geteuid()}/{os.getpid()}/{number}")
        listeners[0].listen()
        self.assertIn("does not answer", self.tutti("status", "--timeout", 1, os.getpid()).stdout)
        listeners[0].close()
        listeners[1].listen()
        status = self.start("status", "--timeout", 3600, os.getpid())
        with listeners[1].accept()[0] as connection:
            connection.recv(4096)
            connection.send((1).to_bytes(8, "little"))
            self.assertIn("runs another release", self.finish(status).stdout)

    def test_ranks_on_other_hosts_answer_through_a_peer(self):
        job = self.act(4, "*:sum:1 3:hold *:sum:2", hosts=2)
        ranks = []

        def all_have_come():
            out, _ = self.start("status", "--json", self.pids[0]).communicate()
            ranks[:] = ranks_of(json.loads(out)) if out else []
            return [rank["state"] for rank in ranks] == ["waiting"] * 3 + ["idle"] and ranks[2]["waits_for"] == [3]

        self.eventually(all_have_come)
        self.assertEqual([rank["pid"] for rank in ranks], self.pids)
        self.assertEqual(ranks[3]["last_calls"], [f"collective 1, {SUM(1)}"])
        self.release()
        self.finish(job)

    def test_a_rank_that_never_joins(self):
        job = self.act(3, "1:hold *:join")
        ranks = ranks_of(self.await_states(["joining", "silent", "joining"]))
        self.assertIn("tutti_comm_create_from_env", ranks[0]["summary"])
        self.release()
        self.finish(job)

    def assert_logs_at_the_timeout(self, script, calls, **variables):
        job = self.act(2, "*:hold:1 *:join " + script, **variables)  # so that the timeout need not cover their start
        self.release(1)
        result = self.finish(job, 3)
        self.assertIn(f"Its last calls, the latest first: {calls}", result.stderr)
        self.assertRegex(result.stdout, "last warning: .*waited .* for rank 1")

    def test_the_record_is_logged_at_a_timeout(self):
        calls = f"collective 2, {SUM(2)}; collective 1, {SUM(1)}\n"
        self.assert_logs_at_the_timeout("*:sum:1 1:hold *:sum:2", calls, TUTTI_TIMEOUT=2)

    @needs_gpu
    def test_the_record_is_logged_at_a_timeout_in_a_replay(self):
        calls = f"collective 3, {SUM(7)}; collective 2, barrier; collective 1, {SUM(7)}\n"
        self.assert_logs_at_the_timeout("*:replay:1 1:hold *:replay:1", calls, **{**GPU, "TUTTI_TIMEOUT": 3})

    @unittest.skipUnless(HAS_NAMESPACES, "a network namespace cannot be made")
    def test_it_finds_every_job_by_itself(self):
        script = """
            "$0" status
            NAME=first "$0" run -n 2 "$1" '*:join' '*:hold' >/dev/null &
            NAME=second "$0" run -n 1 "$1" '*:join' '*:hold' >/dev/null &
            until "$0" status --all >out && [ "$(grep -c 'is in no call' out)" = 3 ]; do sleep 0.02; done
            touch go0; wait; cat out"""
        self.program = "unshare"
        out = self.tutti("-rn", "sh", "-c", "ip link set lo up 2>/dev/null;" + script, TUTTI, ACTOR).stdout
        self.assertTrue(out.startswith("No process of this user has a communicator"), out)
        self.assertEqual(
            sorted(re.findall(r"Communicator \w+ (\w+): size (\d)", out)), [("first", "2"), ("second", "1")]
        )

    def test_refusals(self):
        self.assertIn("'12x'", self.tutti("status", "12x", status=2).stderr)
        self.assertIn("choose", self.tutti("status", "--json", "--prometheus", status=2).stderr)
        self.assertIn("0 to 8", self.tutti("status", "--calls", 9, status=2).stderr)
        self.assertIn("has a communicator", self.tutti("status", os.getpid(), status=1).stderr)
