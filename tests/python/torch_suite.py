"""Runs the tests of process groups that PyTorch ships, on the back end "tutti": all that Gloo must pass without a GPU.

    torch_suite.py [PATTERN...]

It fails unless exactly those fail that docs/pytorch.md lists.
"""

from torch_ranks import fork_ranks  # isort: skip

import fnmatch
import functools
import os
import re
import sys
import tempfile
import unittest
from collections import defaultdict
from multiprocessing import Pipe

from harness import ROOT

RANKS = 3

# The suite chooses its tests by this name when it is imported, and makes its groups by it when it runs.
os.environ.update(BACKEND="gloo", WORLD_SIZE=str(RANKS), CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")

import torch._dynamo  # noqa: F401  (or every rank would import it)
from torch.testing._internal import common_distributed
from torch.testing._internal.distributed import distributed_test as suite


class LikeGloo(str):
    """Some tests ask again, to choose the CPU."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return other in ("tutti", "gloo")


suite.BACKEND = LikeGloo("tutti")
SKIPS = {skip.exit_code for skip in common_distributed.TEST_SKIPS.values()}


class Suite(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    pass


def play(name, log, rank, path):
    for descriptor in (1, 2):
        os.dup2(log.fileno(), descriptor)
    ends = Pipe()
    Suite._run(rank, name, path, ends[0])


def run(name):
    test = getattr(Suite, name)
    if getattr(test, "__unittest_skip__", False) or getattr(test, "_skipped_reason", None):
        return "skipped"
    common_distributed.initialize_temp_directories()
    with tempfile.TemporaryFile("a+") as log:
        statuses = fork_ranks(RANKS, functools.partial(play, name, log), float(os.environ.get("TEST_TIMEOUT", "60")))
        common_distributed.cleanup_temp_dir()
        if SKIPS.intersection(statuses):
            return "skipped"
        if not any(statuses):
            return "passed"
        log.seek(0)
        errors = re.findall(r"\b[\w.]*(?:Error|Exception): .*", log.read())
    print(f"{name}: {errors[0][:200] if errors else statuses}", flush=True)
    return "failed"


def matches(name, patterns):
    return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)


def main():
    listed = re.findall(r"`(test_[\w*]+)`", (ROOT / "docs/pytorch.md").read_text())
    outcomes = defaultdict(list)
    for name in unittest.defaultTestLoader.getTestCaseNames(Suite):
        if matches(name, sys.argv[1:] or ["*"]):
            outcomes[run(name)].append(name)
    print(", ".join(f"{len(names)} {outcome}" for outcome, names in outcomes.items()))
    surprises = [f"{name} failed" for name in outcomes["failed"] if not matches(name, listed)]
    surprises += [f"{name} passed, but is listed" for name in outcomes["passed"] if matches(name, listed)]
    sys.exit("\n".join(surprises) or (0 if outcomes["passed"] else "No test passed"))


if __name__ == "__main__":
    main()
