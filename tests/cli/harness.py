"""What the tests of the command share. $TEST_BUILD is the build folder."""

import os
import subprocess
import tempfile
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

BUILD = Path(os.environ["TEST_BUILD"]).resolve()
TUTTI = BUILD / "bin/tutti"
DROP_IN = BUILD / "lib/tutti/libnccl.so.2"
FAULTY_NCCL = BUILD / "tests/cli/libfaulty_nccl.so"
FAKE_GPUS = BUILD / "tests/cli/libfake_gpus.so"
PATIENCE = 120

ON_STAND_IN = {"LD_LIBRARY_PATH": BUILD / "lib/standin", "TUTTI_DEVICE": "cuda"}
EMULATED_SWITCH = {"NCCL_NVLS_ENABLE": 1, "TUTTI_TEST_NVLS": 1, "LD_LIBRARY_PATH": BUILD / "lib/testing"}
needs_stand_in = unittest.skipUnless((BUILD / "lib/standin/libcuda.so.1").exists(), "this build has no CUDA")

FOREIGN = ("NCCL_", "TUTTI_", "CUDA_", "SLURM_", "OMPI_", "OMP_", "RANK", "LOCAL_", "WORLD_SIZE", "LD_PRELOAD")


def environment(**extra):
    values = {name: value for name, value in os.environ.items() if not name.startswith(FOREIGN)}
    values["TUTTI_DEVICE"] = "cpu"
    values["ASAN_OPTIONS"] = values.get("ASAN_OPTIONS", "") + ":verify_asan_link_order=0"
    return {**values, **{name: str(value) for name, value in extra.items()}}


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


class CommandTest(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        self.program = TUTTI

    def start(self, *arguments, **variables):
        process = subprocess.Popen(
            [str(word) for word in (self.program, *arguments)],
            env=environment(**variables),
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.addCleanup(process.__exit__, None, None, None)
        self.addCleanup(process.kill)
        return process

    def finish(self, process, status=0):
        # Not communicate(), which would lose what an earlier readline() has buffered.
        readers = ThreadPoolExecutor(2)
        reads = [readers.submit(pipe.read) for pipe in (process.stdout, process.stderr)]
        readers.shutdown(wait=False)
        out, err = (read.result(PATIENCE) for read in reads)
        process.wait(PATIENCE)
        self.assertEqual(process.returncode, status, f"{process.args}\n{out}\n{err}")
        return subprocess.CompletedProcess(process.args, status, out, err)

    def tutti(self, *arguments, status=0, **variables):
        return self.finish(self.start(*arguments, **variables), status)

    def eventually(self, condition):
        end = time.monotonic() + PATIENCE
        while not condition():
            self.assertLess(time.monotonic(), end, "it never happened")
            time.sleep(0.01)

    def use_plain_drop_in(self, prefix="prefix"):
        """Installs the command beside a drop-in that any program can load, which a sanitized one is not."""
        root = self.folder / prefix
        (root / "bin").mkdir(parents=True)
        (root / "lib/tutti").mkdir(parents=True)
        self.program = root / "bin/tutti"
        self.program.write_bytes(TUTTI.read_bytes())
        self.program.chmod(0o755)
        (root / "lib/libtutti.so.1").symlink_to(BUILD / "lib/libtutti.so.1")
        drop_in = root / "lib/tutti/libnccl.so.2"
        drop_in.write_bytes(FAKE_GPUS.read_bytes())
        return drop_in.resolve()
