"""Whole programs: the examples, the launchers and the benchmark."""

import importlib.util
import json
import os
import re
import shutil
import sys
import tempfile
import unittest
from pathlib import Path

import tutti
from harness import ROOT, TUTTI, Case, main

EXAMPLE = ROOT / "examples/all_reduce.py"
TWO_RANKS = ["rank 0 of 2: 2 1 1", "rank 1 of 2: 2 1 1"]
LIBRARIES = TUTTI.resolve().parents[1] / "lib"
BENCH = (sys.executable, "-m", "tutti.bench", "-b", "8", "-e", "64K", "-f", "64", "-n", "2", "--repeats", "1")
MPIRUN = ("mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2")
ON_LOOPBACK = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,vader", "OMPI_MCA_oob_tcp_if_include": "lo"}

needs_open_mpi = unittest.skipUnless(shutil.which("ompi_info"), "Open MPI is not installed")


class Launchers(Case):
    def lines(self, *words, **variables):
        return sorted(self.run_program(*words, **variables).stdout.splitlines())

    def test_alone(self):
        self.assertEqual(self.lines(sys.executable, EXAMPLE), ["rank 0 of 1: 1 0 0"])

    def test_tutti_run_even_if_nccl_is_told_not_to_block(self):
        self.assertEqual(self.lines(TUTTI, "run", "-n", 2, sys.executable, EXAMPLE, NCCL_COMM_BLOCKING="0"), TWO_RANKS)

    @needs_open_mpi
    def test_mpirun(self):
        self.assertEqual(self.lines(*MPIRUN, sys.executable, EXAMPLE, **ON_LOOPBACK), TWO_RANKS)

    def test_the_variables_of_srun(self):
        both = 'SLURM_PROCID=0 "$@" & SLURM_PROCID=1 "$@" && wait $!'
        job = {"SLURM_JOB_ID": str(os.getpid()), "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}
        self.assertEqual(self.lines("sh", "-c", both, "srun", sys.executable, EXAMPLE, **job), TWO_RANKS)

    def test_the_variables_of_torchrun(self):
        both = 'RANK=0 LOCAL_RANK=0 "$@" & RANK=1 LOCAL_RANK=1 "$@" && wait $!'
        job = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": str(os.getpid())}
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
        self.assertEqual(self.lines("sh", "-c", both, "torchrun", sys.executable, EXAMPLE, **job, **meeting), TWO_RANKS)

    def test_a_drop_in_from_elsewhere_leaves_one_tutti(self):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "tutti").mkdir()
            for name in ("libtutti.so.1", "tutti/libnccl.so.2"):
                shutil.copy(LIBRARIES / name, Path(folder, name))
            program = "import tutti; tutti.Communicator.from_env().barrier(); print(open('/proc/self/maps').read())"
            maps = self.run_program(sys.executable, "-c", program, LD_PRELOAD=f"{folder}/tutti/libnccl.so.2").stdout
        self.assertEqual(len(set(re.findall(r"/\S*/libtutti\.so\S*", maps))), 1)

    def test_a_daemon_thread_in_a_call_does_not_hold_up_the_exit(self):
        program = (
            "import numpy, threading, time, tutti\n"
            "id, joined = tutti.create_id(), threading.Barrier(3)\n"
            "def wait_for_ever(rank):\n"
            "    comm = tutti.Communicator(id, rank, 2)\n"
            "    joined.wait()\n"
            "    comm.recv(numpy.ones(1), 1 - rank)\n"
            "for rank in (0, 1):\n"
            "    threading.Thread(target=wait_for_ever, args=[rank], daemon=True).start()\n"
            "joined.wait()\n"
            "time.sleep(0.05)"
        )
        self.run_program(sys.executable, "-c", program, TUTTI_TIMEOUT="1000")

    def test_a_rank_that_exits_with_its_communicator_open_is_lost(self):
        program = "import tutti; comm = tutti.Communicator.from_env(); comm.barrier(); comm.rank or comm.barrier()"
        done = self.run_program(TUTTI, "run", "-n", 2, sys.executable, "-c", program, status=1)
        self.assertRegex(done.stderr, "PeerError.*rank 1 exited")

    def test_a_split_into_none_makes_no_communicator(self):
        program = "import tutti; comm = tutti.Communicator.from_env(); comm.split(None); comm.symmetric(8)"
        for blocking in "01":
            with tempfile.TemporaryDirectory() as folder:
                self.run_program(
                    TUTTI,
                    "run",
                    "-n",
                    2,
                    sys.executable,
                    "-c",
                    program,
                    TUTTI_TRACE=folder,
                    NCCL_COMM_BLOCKING=blocking,
                )
                self.assertEqual(len(os.listdir(folder)), 2)

    def test_a_forked_child_is_refused_and_may_make_its_own_communicator(self):
        program = (
            "import numpy, os, sys, tutti, unittest\n"
            "with tutti.Communicator.from_env() as comm:\n"
            "    buffer = comm.symmetric(8)\n"
            "    if comm.rank == 0 and not os.fork():\n"
            "        reduce, view = lambda: comm.all_reduce(numpy.full(1, 100)), lambda: numpy.asarray(buffer)\n"
            "        for call in reduce, view, comm.revoke, buffer.channels, lambda: buffer.of_rank(1):\n"
            "            unittest.TestCase().assertRaisesRegex(tutti.UsageError, 'a forked child cannot', call)\n"
            "        tutti.Communicator(tutti.create_id(), 0, 1).barrier()\n"
            "        sys.exit()\n"
            "    assert comm.rank or os.wait()[1] == 0\n"
            "    assert comm.all_reduce(numpy.full(1, 1))[0] == 2"
        )
        self.run_program(TUTTI, "run", "-n", 2, sys.executable, "-c", program)


class Docs(Case):
    def test_the_examples_of_the_manual_run(self):
        blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
        on_host = [block for block in blocks if "torch" not in block]
        self.assertGreaterEqual(len(on_host), 3)
        self.run_program(TUTTI, "run", "-n", 3, sys.executable, "-c", "\n".join(on_host))


class Kernels(Case):
    def test_ctypes_passes_channels_to_a_kernel_for_the_cpu(self):
        kernel = """
            #include <tutti_device.h>
            int swap(tutti_channels channels)
            {
                tutti_port_channel other = tutti_port_channel_to(channels, 1 - channels.rank, 1);
                return tutti_port_put_and_signal(other, 1, 0, 1) && tutti_port_flush(other) && tutti_port_wait(other);
            }"""
        program = (
            "import ctypes, numpy, sys, tutti\n"
            "with tutti.Communicator.from_env() as comm:\n"
            "    buffer = comm.symmetric(2)\n"
            "    channels, data = buffer.channels('port', count=2), numpy.asarray(buffer)\n"
            "    data[0] = 5 + comm.rank\n"
            "    assert channels.argument.shape == (1,) and channels.argument.tobytes() == bytes(channels)\n"
            "    assert ctypes.CDLL(sys.argv[1]).swap(channels) and data[1] == 6 - comm.rank"
        )
        with tempfile.TemporaryDirectory() as folder:
            source, library = Path(folder, "swap.c"), Path(folder, "swap.so")
            source.write_text(kernel)
            self.run_program("cc", "-shared", "-fPIC", f"-I{tutti.include_path()}", source, "-o", library)
            self.run_program(TUTTI, "run", "-n", 2, sys.executable, "-c", program, library)


class Benchmark(Case):
    def test_it_starts_its_ranks_and_prints_a_table(self):
        table = self.run_program(*BENCH).stdout
        rows = [line.split() for line in table.splitlines() if not line.startswith("#")]
        self.assertEqual([(row[0], row[3]) for row in rows], [("8", "0"), ("512", "0"), ("32768", "0")])
        self.assertRegex(table, "(?s)ranks: 2.*No comparison: mpi4py.*Wrong elements: 0 OK")

    def test_beside_an_nccl(self):
        report = json.loads(self.run_program(*BENCH, "--json", "--vs", LIBRARIES / "tutti/libnccl.so.2").stdout)
        own = report["results"][1]["out_of_place"]
        self.assertEqual((report["wrong"], report["libraries"][1]["name"]), (0, "NCCL"))
        self.assertAlmostEqual(own["speedup"], own["vs"]["time_us"] / own["time_us"])
        self.assertAlmostEqual(own["busbw"], 512 / own["time_us"] / 1000)

    def test_its_json_is_that_of_the_command_which_draws_it(self):
        def check_part(part, whole):
            self.assertIsInstance(whole, (int, float) if isinstance(part, float) else type(part))
            if isinstance(part, dict):
                for key in part.keys() - {"arrays"}:
                    check_part(part[key], whole[key])
            elif isinstance(part, list) and part and whole:
                check_part(part[0], whole[0])

        flags = (*BENCH[3:], "--ranks", 2, "--json", "--vs", LIBRARIES / "tutti/libnccl.so.2")
        text = self.run_program(*BENCH[:3], *flags).stdout
        check_part(json.loads(text), json.loads(self.run_program(TUTTI, "bench", *flags).stdout))
        with tempfile.TemporaryDirectory() as folder:
            source, picture = Path(folder, "run.json"), Path(folder, "run.svg")
            source.write_text(text)
            self.run_program(TUTTI, "bench", "--from", source, "--plot", picture)
            self.assertRegex(picture.read_text(), "(?s)all_reduce, 2 ranks on CPU.*>Tutti .*>NCCL ")

    @needs_open_mpi
    def test_one_rank_of_mpirun_starts_no_others(self):
        self.assertIn("ranks: 1;", self.run_program(*MPIRUN[:-1], 1, *BENCH, **ON_LOOPBACK).stdout)

    @needs_open_mpi
    @unittest.skipUnless(importlib.util.find_spec("mpi4py"), "mpi4py is not installed")
    def test_beside_mpi4py(self):
        report = json.loads(self.run_program(*MPIRUN, *BENCH, "--json", **ON_LOOPBACK).stdout)
        self.assertEqual((report["wrong"], report["libraries"][1]["name"]), (0, "mpi4py"))

    def test_a_missed_element_fails_it(self):
        program = (
            "import tutti, tutti.bench\n"
            "real = tutti.Communicator.all_reduce\n"
            "def short(comm, x, out=None, **rest):\n"
            "    return real(comm, x, **rest) if out is None else real(comm, x[:-1], out[:-1])\n"
            "tutti.Communicator.all_reduce = short\n"
            "tutti.bench.main()"
        )
        done = self.run_program(sys.executable, "-c", program, *BENCH[3:], "--ranks", 1, status=1)
        self.assertIn("Wrong elements: 3 FAILED", done.stdout)

    def test_bad_flags(self):
        self.assertIn("'1X' is not a number", self.run_program(*BENCH, "-b", "1X", status=2).stderr)
        self.assertIn("cannot be loaded", self.run_program(*BENCH, "--ranks", 1, "--vs", "/absent", status=1).stderr)


if __name__ == "__main__":
    main()
