"""Times a float32 all-reduce from Python and checks its results, beside NCCL or mpi4py where one is installed."""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import json
import os
import re
import socket
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy

from . import Communicator, Error, __version__, _command, _native, _peers

PERIOD = 1021


class Arrays(NamedTuple):
    """One framework's, on the communicator's device."""

    name: str
    load: Callable[[Any], Any]  # from NumPy
    address: Callable[[Any], int]
    finish: Callable[[], object] = lambda: None
    gpu: str = ""  # the same for ranks that share one
    backend: str = "cpu"
    device_name: str = "CPU"


def open_arrays(name: str, comm: Communicator) -> Arrays:
    module = importlib.import_module(name)
    label = f"{name} {module.__version__}"
    if name == "cupy":
        device = module.cuda.Device(comm.gpu)
        device.use()
        arrays = Arrays(label, module.asarray, lambda x: int(x.data.ptr), device.synchronize, device.pci_bus_id)
        runtime = module.cuda.runtime
        device_name = runtime.getDeviceProperties(comm.gpu)["name"].decode()
        return arrays._replace(backend="hip" if runtime.is_hip else "cuda", device_name=device_name)
    if name == "numpy":
        return Arrays(label, numpy.asarray, lambda x: int(x.ctypes.data))
    arrays = Arrays(label, lambda x: module.from_numpy(x).to(comm.device), lambda x: int(x.data_ptr()))
    if comm.gpu is None:
        return arrays
    module.cuda.set_device(comm.gpu)
    gpu, backend = module.cuda.get_device_properties(comm.gpu), "hip" if module.version.hip else "cuda"
    return arrays._replace(finish=module.cuda.synchronize, gpu=str(gpu.uuid), backend=backend, device_name=gpu.name)


def pattern(rank: int) -> Any:
    """Small whole numbers, whose sums are exact in any order."""
    return (numpy.arange(PERIOD) * (2 * rank + 1) + rank) % PERIOD + 1


def measure(comm: Communicator, arrays: Arrays, libraries: list[_peers.Library], count: int, flags: Any) -> list[Any]:
    """The libraries take turns on the same arrays. Each timing begins with a poisoned output, and ends in a check."""

    def load(period: Any) -> Any:
        return arrays.load(numpy.resize(period.astype(numpy.float32), count))

    x, out = load(pattern(comm.rank)), load(pattern(0))
    expected = load(sum(pattern(rank) for rank in range(comm.size)))
    seconds = numpy.zeros((len(libraries), flags.repeats))
    wrong = numpy.zeros(len(libraries), numpy.int64)
    for repeat in range(flags.repeats):
        for index, library in enumerate(libraries):
            call = library.bind(x, out)
            call()
            out[:] = -1
            arrays.finish()
            comm.barrier()
            start = time.perf_counter()
            for _ in range(flags.iters):
                call()
            arrays.finish()
            seconds[index, repeat] = (time.perf_counter() - start) / flags.iters
            wrong[index] = max(wrong[index], int((out != expected).sum()))
    comm.all_reduce(seconds, op="avg")
    comm.all_reduce(wrong)
    crossing = 4 * count * 2 * (comm.size - 1) / comm.size
    return [
        {"time_us": median * 1e6, "algbw": 4 * count / median / 1e9, "busbw": crossing / median / 1e9, "wrong": errors}
        for median, errors in zip(numpy.median(seconds, axis=1).tolist(), wrong.tolist())
    ]


def share_a_gpu(comm: Communicator, arrays: Arrays) -> bool:
    own = numpy.frombuffer(arrays.gpu.encode().ljust(64), numpy.uint8)
    gpus = comm.all_gather(own, numpy.empty((comm.size, 64), numpy.uint8))
    return bool(arrays.gpu) and len(numpy.unique(gpus, axis=0)) < comm.size


def open_libraries(comm: Communicator, arrays: Arrays, vs: str | None, notes: list[str]) -> list[_peers.Library]:
    own = _peers.Library("Tutti", __version__, lambda x, out: lambda: comm.all_reduce(x, out))
    if share_a_gpu(comm, arrays):
        notes.append("Ranks share a GPU: links between GPUs are not measured")  # `tutti bench --from` looks for this
        notes.append("NCCL allows that from 2.30, and is held to 16 blocks")
        os.environ.setdefault("NCCL_MULTI_RANK_GPU_ENABLE", "1")
        os.environ.setdefault("NCCL_MAX_CTAS", "16")
    try:
        return [own, _peers.nccl(comm, vs, arrays.address) if vs or arrays.gpu else _peers.mpi(comm)]
    except _peers.Unavailable as reason:
        if vs:
            raise
        notes.append(f"No comparison: {reason}")
        return [own]


def describe_run(comm: Communicator, arrays: Arrays, flags: Any) -> dict[str, Any]:
    """The keys are those of `tutti bench --json`, whose --from draws them."""
    own = numpy.array(
        [(socket.gethostname(), os.getpid(), comm.gpu or 0, arrays.device_name)],
        [("host", "U255"), ("pid", "i8"), ("device", "i8"), ("device_name", "U255")],
    )
    ranks = comm.all_gather(own, numpy.empty(comm.size, own.dtype))
    settings = {name: getattr(flags, name) for name in ("minbytes", "maxbytes", "stepfactor", "iters", "repeats")}
    return {
        "version": 1,
        "collective": "all_reduce",
        "backend": arrays.backend,
        "arrays": arrays.name,
        "settings": {**settings, "cudagraph": 0, "local_register": 0},
        "ranks": [dict(zip(own.dtype.names or (), rank)) for rank in ranks.tolist()],
    }


def make_row(count: int, cells: list[Any]) -> dict[str, Any]:
    result = dict(cells[0])
    if len(cells) > 1:
        result.update(vs=cells[1], speedup=cells[1]["time_us"] / cells[0]["time_us"])
    return {"size": 4 * count, "count": count, "type": "float", "op": "sum", "root": -1, "out_of_place": result}


def sweep(comm: Communicator, arrays: Arrays, flags: Any) -> bool:
    def say(line: str) -> None:
        if comm.rank == 0 and not flags.json:
            print(line, flush=True)

    flags.maxbytes = flags.maxbytes or max(flags.minbytes, (256 if arrays.gpu else 64) << 20)
    report = describe_run(comm, arrays, flags)
    notes: list[str] = []
    libraries = open_libraries(comm, arrays, flags.vs, notes)
    notes += libraries[-1].notes
    names = [f"{library.name} {library.version}" for library in libraries]
    compares = len(libraries) > 1
    say(f"# all_reduce of float32, out of place; ranks: {comm.size}; arrays: {arrays.name} on {comm.device}")
    for note in [" beside ".join(names), *notes]:
        say(f"# {note}")
    say(f"#{'bytes':>11}" + f"{'time (us)':>13}{'busbw (GB/s)':>14}{'wrong':>7}" * len(names) + "  speed-up" * compares)

    results = []
    size, wrong = flags.minbytes, 0
    while size <= flags.maxbytes:
        cells = measure(comm, arrays, libraries, size // 4, flags)
        row = make_row(size // 4, cells)
        line = "".join(f"{cell['time_us']:13.2f}{cell['busbw']:14.2f}{cell['wrong']:7}" for cell in cells)
        if compares:
            line += f"{row['out_of_place']['speedup']:10.2f}"
        say(f"{row['size']:12}{line}")
        results.append(row)
        wrong += sum(cell["wrong"] for cell in cells)
        size *= flags.stepfactor
    for library in libraries:
        library.close()

    report["libraries"] = [{"name": library.name, "version": library.version} for library in libraries]
    report.update(notes=notes, results=results, wrong=wrong, ok=wrong == 0)
    if compares:
        speedup = statistics.geometric_mean(row["out_of_place"]["speedup"] for row in results)
        report["speedup"] = {"out_of_place": speedup}
        say(f"# Speed-up, geometric mean: {speedup:.2f}")
    say(f"# Wrong elements: {wrong} {'FAILED' if wrong else 'OK'}")
    if comm.rank == 0 and flags.json:
        print(json.dumps(report, indent=2), flush=True)
    comm.barrier()
    return wrong == 0


def at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        match = re.fullmatch(r"(\d+)([KMG]?)", text.upper())
        if not match or (value := int(match[1]) << {"": 0, "K": 10, "M": 20, "G": 30}[match[2]]) < least:
            raise argparse.ArgumentTypeError(f"'{text}' is not a number from {least} up, such as 8 or 1K")
        return value

    return parse


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tutti.bench", description=__doc__)
    add = parser.add_argument
    add("--ranks", type=at_least(1), help="processes to start, if no launcher has (one for each GPU, at least 2)")
    add("--arrays", choices=("numpy", "cupy", "torch"), help="by default the first installed that can use the GPU")
    add("-b", "--minbytes", type=at_least(4), default=1024, help="smallest size (1K)")
    add("-e", "--maxbytes", type=at_least(4), help="largest size (256M; 64M on the CPU)")
    add("-f", "--stepfactor", type=at_least(2), default=4, help="factor between sizes (4)")
    add("-n", "--iters", type=at_least(1), default=20, help="calls in one timing (20)")
    add("--repeats", type=at_least(1), default=5, help="report the median of this many timings (5)")
    add("--vs", metavar="PATH", help="the libnccl.so.2 to compare with")
    add("--json", action="store_true", help="print JSON instead of the table")
    flags = parser.parse_args()
    if flags.maxbytes and flags.maxbytes < flags.minbytes:
        parser.error(f"--maxbytes is {flags.maxbytes}, which is less than --minbytes, {flags.minbytes}")
    if flags.arrays and not importlib.util.find_spec(flags.arrays):
        parser.error(f"{flags.arrays} is not installed")
    return flags


def run(flags: argparse.Namespace) -> bool:
    gpus = 0 if flags.arrays == "numpy" else _native.count_gpus()
    usable = (name for name in ("cupy", "torch") if gpus and importlib.util.find_spec(name))
    name = flags.arrays or next(usable, "numpy")
    gpus = 0 if name == "numpy" else gpus
    with Communicator.from_env(device="cpu") as launched:
        # A single task of srun does not count, since it may be a shell.
        has_launcher = launched.size > 1 or "OMPI_COMM_WORLD_RANK" in os.environ or "LOCAL_RANK" in os.environ
    ranks = flags.ranks or (launched.size if has_launcher else max(gpus, 2))
    if not has_launcher and ranks > 1:
        _command.execute("run", "-n", str(ranks), "--", sys.executable, "-m", "tutti.bench", *sys.argv[1:])
    if ranks != launched.size:
        sys.exit(f"tutti.bench: --ranks is {ranks}, but the launcher started {launched.size}")
    with Communicator.from_env(device="cuda" if gpus or name == "cupy" else "cpu") as comm:
        return sweep(comm, open_arrays(name, comm), flags)


def main() -> None:
    try:
        sys.exit(0 if run(parse_flags()) else 1)
    except (Error, _peers.Unavailable, MemoryError) as error:
        sys.exit(f"tutti.bench: {error}")


if __name__ == "__main__":
    main()
