#!/usr/bin/env python3
"""Times the collectives of torch.distributed on CPU tensors, with Tutti and with Gloo, and prints a Markdown table.

The two take turns on the same float32 tensors. A size is that of a call's larger buffer. A time is the slowest rank's
mean over a run of calls, and the median of several runs. Every result is compared with Gloo's.
"""

from __future__ import annotations

import argparse
import functools
import math
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
import tutti.torch  # noqa: F401

SIZES = [1 << 10, 12 << 10, 100 << 10, 1 << 20, 9 << 20, 64 << 20]
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def calls_on(x: torch.Tensor, out: torch.Tensor) -> dict[str, tuple[Callable[..., object], torch.Tensor]]:
    """Each takes `group=`, and comes with the tensor in which every rank has a defined result."""
    rank, size = dist.get_rank(), dist.get_world_size()
    parts, outs, bind = list(x.chunk(size)), list(out.chunk(size)), functools.partial

    def exchange(group: dist.ProcessGroup) -> None:
        sent, received = (
            dist.P2POp(dist.isend, x, (rank + 1) % size, group),
            dist.P2POp(dist.irecv, out, (rank - 1) % size, group),
        )
        for work in dist.batch_isend_irecv([sent, received]):
            work.wait()

    return {
        "all_reduce": (bind(dist.all_reduce, x), x),
        "all_reduce_async": (lambda group: dist.all_reduce(x, group=group, async_op=True).wait(), x),
        "all_gather_single": (bind(all_gather_single, out, parts[0]), out),
        "reduce_scatter_single": (bind(reduce_scatter_single, outs[0], x), out),
        "all_to_all_single": (bind(dist.all_to_all_single, out, x), out),
        "broadcast": (bind(dist.broadcast, x, 0), x),
        "reduce": (bind(dist.reduce, x, 0), out if rank else x),
        "all_gather": (bind(dist.all_gather, outs, parts[0]), out),
        "reduce_scatter": (bind(dist.reduce_scatter, outs[0], parts), out),
        "gather": (bind(dist.gather, parts[0], None if rank else outs, 0), out),
        "scatter": (bind(dist.scatter, outs[0], None if rank else parts, 0), out),
        "send_recv": (exchange, out),
    }


def time_calls(call: Callable[..., object], group: dist.ProcessGroup, count: int, clock: Callable[[], float]) -> float:
    dist.barrier()
    start = clock()
    for _ in range(count):
        call(group=group)
    seconds = torch.tensor((clock() - start) / count, dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds)


def measure(name: str, nbytes: int, groups: list[dist.ProcessGroup], options: argparse.Namespace) -> list[float]:
    size = dist.get_world_size()
    x, out = torch.empty(2, max(nbytes // 4 // size, 1) * size)
    call, result = calls_on(x, out)[name]
    results = []
    for group in groups:
        x.copy_(torch.arange(len(x)) % 251 * (dist.get_rank() + 1))
        out.zero_()
        call(group=group)
        results.append(result.clone())
    if not torch.equal(*results):
        sys.exit(f"{name} of {nbytes} bytes: the two back ends differ on rank {dist.get_rank()}")
    x.zero_()  # so that sums in place stay finite
    counts = [max(2, int(options.seconds / time_calls(call, group, 2, time.perf_counter))) for group in groups]
    clock = time.process_time if options.cpu_time else time.perf_counter
    runs = [[time_calls(call, *turn, clock) for turn in zip(groups, counts)] for _ in range(options.repeats)]
    return [statistics.median(times) * 1e6 for times in zip(*runs)]


def play(rank: int, size: int, path: str, options: argparse.Namespace) -> None:
    dist.init_process_group("tutti", store=dist.FileStore(path), rank=rank, world_size=size)
    groups = [dist.group.WORLD, dist.new_group(backend="gloo")]
    for name in options.calls or calls_on(*torch.empty(2, size)):
        times = [measure(name, nbytes, groups, options) for nbytes in options.sizes]
        cells = [f"{ours:.0f} / {gloo:.0f}" for ours, gloo in times]
        gains = [gloo / ours for ours, gloo in times]
        mean = math.prod(gains) ** (1 / len(gains))
        if rank == 0:
            print(f"| {name} | {size} | {' | '.join(cells)} | {min(gains):.1f} | {mean:.1f} |", flush=True)
    dist.destroy_process_group()


def launch(size: int, options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        context = multiprocessing.get_context("fork")
        ranks = [context.Process(target=play, args=(rank, size, f"{folder}/store", options)) for rank in range(size)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    if any(process.exitcode for process in ranks):
        sys.exit(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calls", nargs="*", help="such as all_reduce (default: all)")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 8], help="(default: 2 8)")
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES, help="in bytes (default: 1 KiB to 64 MiB)")
    parser.add_argument("--seconds", type=float, default=0.05, help="the length of a run (default: 0.05)")
    parser.add_argument("--repeats", type=int, default=5, help="runs for each time (default: 5)")
    parser.add_argument("--cpu-time", action="store_true", help="count a rank's CPU time, and not the time that passes")
    options = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    print(
        f"PyTorch {torch.__version__} on {len(os.sched_getaffinity(0))} cores. Microseconds with Tutti / with Gloo.\n"
    )
    print(f"| Call | Ranks | {' | '.join(f'{n / 1024:g} KiB' for n in options.sizes)} | Least gain | Geometric mean |")
    print("|---" * (len(options.sizes) + 4) + "|", flush=True)
    for size in options.ranks:
        launch(size, options)


if __name__ == "__main__":
    main()
