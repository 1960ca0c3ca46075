import os
import shutil
import signal
import unittest
from pathlib import Path

from harness import FAKE_GPUS, TUTTI, CommandTest, is_running

# Records each call, and makes a pipe as the daemon does.
MOCK_CONTROL = """#!/bin/sh
echo "$CUDA_MPS_PIPE_DIRECTORY ${1:-$(cat)}" >>"$MPS_LOG"
touch "$CUDA_MPS_PIPE_DIRECTORY/control"
exit "${MPS_STATUS:-0}"
"""

# Leaves the number of a child in a file, and waits.
PARENT = "sleep 600 & echo $! >tmp$RANK; mv tmp$RANK pid$RANK; wait"


class RunTest(CommandTest):
    def setUp(self):
        super().setUp()
        self.drop_in = self.use_plain_drop_in()

    def child_of(self, rank):
        path = self.folder / f"pid{rank}"
        self.eventually(path.exists)
        return int(path.read_text())


class Hosts(RunTest):
    def test_ranks_are_dealt_in_blocks(self):
        script = 'echo "$RANK $NCCL_HOSTID $GROUP_RANK/$GROUP_WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE"'
        lines = sorted(self.tutti("run", "-n", 3, "--hosts", 2, "sh", "-c", script).stdout.splitlines())
        self.assertEqual(lines, ["0 host0 0/2 0/2", "1 host0 0/2 1/2", "2 host1 1/2 0/1"])
        self.assertIn("only 2 processes", self.tutti("run", "-n", 2, "--hosts", 3, "true", status=2).stderr)

    def test_keeping_going_fails_only_if_all_do(self):
        self.tutti("run", "-n", 2, "--keep-going", "sh", "-c", "sleep 0.$RANK; exit $((1 - RANK))")
        self.tutti("run", "-n", 2, "--keep-going", "sh", "-c", "exit 3", status=3)


class Preload(RunTest):
    def test_the_program_keeps_its_arguments_and_status(self):
        script = 'echo "$LD_PRELOAD|$0|$1|$RANK"; exit 7'
        out = self.tutti("run", "sh", "-c", script, "-n", "a b", status=7).stdout
        self.assertEqual(out, f"{self.drop_in}|-n|a b|\n")

    def test_other_preloads_stay_in_front_unless_they_are_nccl(self):
        show = ("run", "--", "printenv", "LD_PRELOAD")
        self.assertEqual(self.tutti(*show, LD_PRELOAD=FAKE_GPUS).stdout, f"{FAKE_GPUS}:{self.drop_in}\n")
        other = self.folder / "libnccl.so.2"
        other.symlink_to(FAKE_GPUS)
        self.assertEqual(self.tutti(*show, LD_PRELOAD=other).stdout, f"{self.drop_in}:{other}\n")

    def test_deepep_is_told_to_accept_the_drop_in(self):
        show = ("printenv", "EP_SUPPRESS_NCCL_CHECK")
        self.assertEqual(self.tutti("run", *show).stdout, "1\n")
        self.assertEqual(self.tutti("run", "-n", 2, *show).stdout, "1\n1\n")
        self.assertEqual(self.tutti("run", *show, EP_SUPPRESS_NCCL_CHECK=0).stdout, "0\n")

    def test_a_prefix_that_ld_preload_cannot_spell(self):
        drop_in = self.use_plain_drop_in("my files: 2")
        for flags in ((), ("-n", 2)):
            result = self.tutti("run", *flags, "sh", "-c", "cat /proc/self/maps; true")
            self.assertIn(str(drop_in), result.stdout)
            self.assertEqual(result.stderr, "")

    def test_what_is_missing_is_named(self):
        self.assertIn("'absent-program'", self.tutti("run", "absent-program", status=127).stderr)
        self.assertIn("'absent-program'", self.tutti("run", "-n", 2, "absent-program", status=127).stderr)
        self.tutti("run", self.drop_in, status=126)
        self.assertIn("program", self.tutti("run", "-n", 2, "--", status=2).stderr)
        self.assertIn("'0'", self.tutti("run", "-n", 0, "true", status=2).stderr)
        self.drop_in.unlink()
        self.assertIn(str(self.drop_in), self.tutti("run", "true", status=1).stderr)


class Ranks(RunTest):
    def test_variables(self):
        script = "echo $RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $GROUP_RANK $MASTER_ADDR $MASTER_PORT $TUTTI_JOB"
        rows = sorted(line.split() for line in self.tutti("run", "-n", 3, "sh", "-c", script).stdout.splitlines())
        port, job = rows[0][6:]
        self.assertEqual(rows, [[rank, rank, "3", "3", "0", "127.0.0.1", port, job] for rank in "012"])
        self.assertIn(int(port), range(1024, 65536))
        self.assertNotEqual(self.tutti("run", "-n", 1, "printenv", "TUTTI_JOB", TUTTI_JOB=job).stdout.strip(), job)

    def test_an_early_success_stops_nobody(self):
        script = "[ $RANK = 0 ] || { sleep 0.2; echo late; }"
        self.assertEqual(self.tutti("run", "-n", 2, "sh", "-c", script).stdout, "late\n")

    def test_a_failure_stops_the_rest_and_their_children(self):
        for prelude, grace, ending, status in (("", 600, "exit 5", 5), ("trap '' TERM;", 0, "kill -9 $$", 137)):
            script = f"if [ $RANK = 0 ]; then {prelude} {PARENT}; fi; until [ -e pid0 ]; do sleep 0.01; done; {ending}"
            result = self.tutti("run", "-n", 2, "--grace", grace, "sh", "-c", script, status=status)
            self.assertIn("rank 1", result.stderr)
            self.assertFalse(is_running(self.child_of(0)))
            (self.folder / "pid0").unlink()

    def test_signals_are_passed_on(self):
        script = "trap 'touch got$RANK' USR1; echo $$ >tmp$RANK; mv tmp$RANK pid$RANK; while :; do sleep 0.05; done"
        process = self.start("run", "-n", 2, "sh", "-c", script)
        pids = [self.child_of(0), self.child_of(1)]
        process.send_signal(signal.SIGUSR1)
        self.eventually(lambda: (self.folder / "got0").exists() and (self.folder / "got1").exists())
        process.send_signal(signal.SIGTERM)
        self.finish(process, 143)
        self.assertFalse(any(map(is_running, pids)))


class Pmi(CommandTest):
    BENCH = ("bench", "-e", "1K", "-g", 1, "-n", 1)

    def test_bench_is_one_job_or_says_why_not(self):
        job = {"PMI_SIZE": 2, "MPI_LOCALNRANKS": 2, "HOME": self.folder}
        self.assertIn("PMI_FD", self.tutti(*self.BENCH, PMI_RANK=0, MPI_LOCALRANKID=0, **job, status=1).stderr)
        ranks = [self.start(*self.BENCH, PMI_RANK=i, MPI_LOCALRANKID=i, TUTTI_JOB="x", **job) for i in range(2)]
        self.assertEqual([self.finish(rank).stdout.count("#  Rank ") for rank in ranks], [2, 0])

    @unittest.skipUnless(shutil.which("mpiexec.hydra"), "MPICH is not installed")
    def test_bench_under_hydra(self):
        self.program = "mpiexec.hydra"
        for hosts in ("", "export NCCL_SOCKET_IFNAME=lo NCCL_HOSTID=h$((PMI_RANK / 2)); "):
            out = self.tutti(
                "-n", 3, "sh", "-c", hosts + 'exec "$@"', "sh", TUTTI, *self.BENCH, HOME=self.folder
            ).stdout
            self.assertEqual(out.count("#  Rank "), 3)


@unittest.skipIf(os.path.exists("/tmp/nvidia-mps/control"), "this machine runs MPS already")
class Mps(RunTest):
    SHOW = ("sh", "-c", "echo $CUDA_MPS_PIPE_DIRECTORY $CUDA_VISIBLE_DEVICES")

    def setUp(self):
        super().setUp()
        control = self.folder / "nvidia-cuda-mps-control"
        control.write_text(MOCK_CONTROL)
        control.chmod(0o755)
        self.log = self.folder / "log"
        self.log.touch()
        self.mock = {"PATH": f"{self.folder}:{os.environ['PATH']}", "MPS_LOG": self.log, "LD_PRELOAD": FAKE_GPUS}

    def assert_started_and_stopped(self):
        folder = self.log.read_text().split()[0]
        self.assertEqual(self.log.read_text(), f"{folder} -d\n{folder} quit -t 5\n")
        self.assertFalse(Path(folder).exists())
        self.log.write_text("")
        return folder

    def test_ranks_that_share_gpus_get_a_daemon(self):
        out = self.tutti("run", "-n", 3, *self.SHOW, FAKE_GPUS=2, CUDA_VISIBLE_DEVICES="97,98", **self.mock).stdout
        self.assertEqual(out, f"{self.assert_started_and_stopped()} 0,1\n" * 3)

    def test_no_daemon_is_started_without_need(self):
        self.assertEqual(self.tutti("run", "-n", 2, *self.SHOW, FAKE_GPUS=2, **self.mock).stdout, "\n\n")
        out = self.tutti("run", "-n", 2, *self.SHOW, CUDA_MPS_PIPE_DIRECTORY=self.folder, **self.mock).stdout
        self.assertEqual(out, f"{self.folder}\n" * 2)
        self.assertEqual(self.log.read_text(), "")

    def test_it_stops_after_a_failure_or_a_signal(self):
        self.tutti("run", "-n", 2, "false", status=1, **self.mock)
        self.assert_started_and_stopped()
        for number, status in ((signal.SIGTERM, 143), (signal.SIGKILL, -9)):
            process = self.start("run", "-n", 2, "sh", "-c", "echo up; exec sleep 600", **self.mock)
            process.stdout.readline()
            process.send_signal(number)
            self.finish(process, status)
            self.assert_started_and_stopped()

    def test_a_missing_or_failing_daemon_is_only_a_warning(self):
        for change in ({"PATH": self.folder / "absent"}, {"MPS_STATUS": 1}):
            result = self.tutti("run", "-n", 2, "/bin/sh", *self.SHOW[1:], **{**self.mock, **change})
            self.assertIn("cannot start nvidia-cuda-mps-control", result.stderr)
            self.assertEqual(result.stdout, "\n\n")
        self.assertFalse(Path(self.log.read_text().split()[0]).exists())

    def test_bench_puts_8_ranks_on_a_lone_gpu(self):
        out = self.tutti("bench", "-e", "1K", "-n", 1, **self.mock).stdout
        self.assertEqual(out.count("#  Rank "), 8)
        self.assert_started_and_stopped()

    def test_bench_under_a_launcher_without_mps(self):
        job = {"WORLD_SIZE": 2, "TUTTI_JOB": self.folder, "HOME": self.folder, **self.mock}
        ranks = [self.start("bench", "-e", "1K", "-n", 1, RANK=rank, **job) for rank in range(2)]
        for rank in ranks:
            self.finish(rank)
        self.assert_started_and_stopped()
