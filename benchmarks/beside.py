"""One of two ranks. Rank 0 measures the GPU's limits, and times a matrix multiplication alone and beside each
library's all-reduces, in turns. It writes FOLDER/beside.json, and needs PyTorch.

    beside.py RANK FOLDER NAME=LIBRARY...
"""

import ctypes
import importlib
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

torch: Any = importlib.import_module("torch")

SIDE, PRODUCTS = 8192, 40
SUM_BYTES, SUMS = 64 << 20, 400
FLOAT32, SUM = 7, 0
REPEATS, TURNS = 3, 6


class Id(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


def require(result: int) -> None:
    if result:
        sys.exit(f"a call of the library failed with {result}")


def await_file(path: Path) -> None:
    end = time.monotonic() + 30
    while not path.exists():
        if time.monotonic() > end:
            sys.exit("the other rank never came")
        time.sleep(0.01)


def connect(path: str, rank: int, meeting: Path) -> Callable[[Any, Any], None]:
    """Returns its all-reduce of a tensor's first row into its second. PyTorch has loaded an NCCL of its own, which must not serve."""
    library = ctypes.CDLL(path, os.RTLD_LOCAL | os.RTLD_DEEPBIND)
    unique, comm = Id(), ctypes.c_void_p()
    if rank == 0:
        require(library.ncclGetUniqueId(ctypes.byref(unique)))
        meeting.with_suffix(".new").write_bytes(bytes(unique))
        meeting.with_suffix(".new").rename(meeting)
    await_file(meeting)
    require(library.ncclCommInitRank(ctypes.byref(comm), 2, Id.from_buffer_copy(meeting.read_bytes()), rank))

    def all_reduce(tensor: Any, stream: Any) -> None:
        data, count = ctypes.c_void_p(tensor[0].data_ptr()), ctypes.c_size_t(tensor[0].numel())
        result = ctypes.c_void_p(tensor[1].data_ptr())
        require(library.ncclAllReduce(data, result, count, FLOAT32, SUM, comm, ctypes.c_void_p(stream.cuda_stream)))

    return all_reduce


def mark(stream: Any = None) -> Any:
    event = torch.cuda.Event(enable_timing=True)
    event.record(stream)
    return event


def time_us(work: Callable[[], Any], times: int) -> float:
    def once() -> float:
        start = mark()
        for _ in range(times):
            work()
        end = mark()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3 / times

    once()
    return statistics.median(once() for _ in range(REPEATS))


def time_together(multiply: Callable[[], Any], all_reduce: Callable[[], None], stream: Any) -> tuple[float, float]:
    """The time of a product, and of an all-reduce while the products run. The all-reduces go on before and after."""
    marks = []
    for i in range(SUMS):
        all_reduce()
        marks.append(mark(stream))
        if i == SUMS // 2:
            torch.cuda.current_stream().wait_event(marks[10])
            start = mark()
            for _ in range(PRODUCTS):
                multiply()
            end = mark()
    torch.cuda.synchronize()
    span = float(start.elapsed_time(end))
    moments = [float(start.elapsed_time(each)) for each in marks]
    if moments[-1] < span:
        sys.exit("the all-reduces ended before the products")
    return span * 1e3 / PRODUCTS, span * 1e3 / max(1, sum(0 < moment <= span for moment in moments))


def measure_limits() -> dict[str, float]:
    source = torch.ones(1 << 28, device="cuda")
    target, one = torch.empty_like(source), source[:1]
    graph = torch.cuda.CUDAGraph()
    one.zero_()
    with torch.cuda.graph(graph):
        for _ in range(200):
            one.zero_()
    return {
        "copy_gb_s": source.nbytes / time_us(lambda: target.copy_(source), 10) / 1e3,
        "kernel_us": time_us(graph.replay, 10) / 200,
    }


def main() -> None:
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    torch.cuda.set_device(rank % torch.cuda.device_count())
    matrix = torch.randn(SIDE, SIDE, device="cuda", dtype=torch.bfloat16)
    product, stream = torch.empty_like(matrix), torch.cuda.Stream()
    both = torch.full((2, SUM_BYTES // 4), rank + 1.0, device="cuda")

    def multiply() -> None:
        if rank == 0:
            torch.mm(matrix, matrix, out=product)

    def meet(occasion: str) -> None:
        """On the host, so that no kernel of the other rank waits on the GPU meanwhile."""
        torch.cuda.synchronize()
        (folder / f"{occasion}.{rank}").touch()
        await_file(folder / f"{occasion}.{1 - rank}")

    meet("ready")
    limits = measure_limits() if rank == 0 else {}
    paths = dict(argument.split("=", 1) for argument in sys.argv[3:])
    libraries = {name: partial(connect(path, rank, folder / name), both, stream) for name, path in paths.items()}
    alone, times = [], {name: list[tuple[float, ...]]() for name in paths}
    for turn in range(TURNS):
        meet(f"alone{turn}")
        alone.append(time_us(multiply, PRODUCTS))
        for name in list(paths)[:: -1 if turn % 2 else 1]:
            meet(f"{name}{turn}")
            with torch.cuda.stream(stream):
                both[1].zero_()
                sum_us = time_us(libraries[name], 20)
            if rank == 0:
                times[name].append((sum_us, *time_together(multiply, libraries[name], stream)))
            else:
                for _ in range(SUMS):
                    libraries[name]()
            torch.cuda.synchronize()
            if not bool((both[1] == 3).all()):
                sys.exit(f"{name}'s sums are wrong")
    if rank == 0:
        keys = "alone_us", "product_us", "beside_us"
        medians = {name: dict(zip(keys, map(statistics.median, zip(*rows)))) for name, rows in times.items()}
        report = {"side": SIDE, "bytes": SUM_BYTES, "alone_us": statistics.median(alone), "libraries": medians}
        (folder / "beside.json").write_text(json.dumps(report | limits))
    os._exit(0)  # both libraries still have threads


if __name__ == "__main__":
    main()
