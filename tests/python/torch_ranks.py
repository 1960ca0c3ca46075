"""Ranks for the tests of tutti.torch. They are forked, so that PyTorch is imported only once."""

import functools
import importlib.util
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import time
from datetime import timedelta

if not importlib.util.find_spec("torch"):
    print("Skipped: PyTorch is not installed")
    sys.exit(77)

import torch
import torch.distributed as dist
import tutti.torch
from harness import PATIENCE

ON_GPU = os.environ.get("TUTTI_DEVICE", "cpu") != "cpu"
DEVICE = "cuda" if ON_GPU else "cpu"
RELEASE = tuple(int(number) for number in torch.__version__.split(".")[:2])
torch.set_num_threads(1)
torch.testing.assert_close(torch.ones(1), torch.ones(1))  # or every rank would import what it needs


def fork_ranks(size, function, patience=PATIENCE):
    """Calls function(rank, path of a store), and gives the exit statuses. The first failure ends the others."""
    with tempfile.TemporaryDirectory() as folder:
        context = multiprocessing.get_context("fork")
        ranks = [context.Process(target=function, args=(rank, f"{folder}/store")) for rank in range(size)]
        for process in ranks:
            process.start()
        end = time.monotonic() + patience
        while time.monotonic() < end and not any(process.exitcode for process in ranks):
            running = [process.sentinel for process in ranks if process.is_alive()]
            if not running:
                break
            multiprocessing.connection.wait(running, 1)
        for process in ranks:
            process.kill()
            process.join()
    return [process.exitcode for process in ranks]


def exit_without_gpu(*unused):
    try:
        tutti.Communicator(tutti.create_id(), 0, 1).close()
    except tutti.UnsupportedError:
        sys.exit(77)
    sys.exit(0 if torch.cuda.is_available() else 77)


# A process that has looked for a GPU cannot fork one that uses it.
if ON_GPU and fork_ranks(1, exit_without_gpu) == [77]:
    print("Skipped: there is no such GPU, or PyTorch lacks it")
    sys.exit(77)


def on_ranks(size, backend="tutti"):
    """The test runs on that many ranks, and gets its own rank and their number."""

    def decorate(test):
        def play(case, rank, path):
            if ON_GPU:
                torch.cuda.set_device(rank % torch.cuda.device_count())
            case.store = dist.FileStore(path)
            dist.init_process_group(
                backend, store=case.store, rank=rank, world_size=size, timeout=timedelta(seconds=PATIENCE)
            )
            test(case, rank, size)
            if dist.is_initialized():
                dist.destroy_process_group()

        @functools.wraps(test)
        def launch(case):
            case.assertEqual(fork_ranks(size, functools.partial(play, case)), [0] * size)

        return launch

    return decorate
