#!/usr/bin/env python3
"""Measures Tutti beside its peers, and keeps each run's JSON in a folder, from which tables.py writes the page."""

import argparse
import fnmatch
import importlib.util
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
OTHERS = ["all_gather", "reduce_scatter", "alltoall", "broadcast", "reduce", "sendrecv"]
MPIRUN = "mpirun --allow-run-as-root --oversubscribe --bind-to none --mca pml ob1 --mca btl self,vader"
MPIRUN += " --mca oob_tcp_if_include lo"
LAUNCHES = 3
PATIENCE = 120
STALLS = 5  # of NCCL, after each of which a run starts again

# What `tutti bench --vs` sets where ranks share a GPU.
ON_ONE_GPU = {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_MAX_CTAS": "16", "NCCL_TESTS_DEVICE": "0"}

Json = dict[str, Any]


class SkippedError(Exception):
    pass


class Comparison:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options, self.scratch = options, scratch
        self.tutti = str(options.build.resolve() / "bin/tutti")
        self.drop_in = str(options.build.resolve() / "lib/tutti/libnccl.so.2")

    def nccl(self) -> str:
        if not self.options.nccl:
            raise SkippedError("it needs --nccl")
        return str(self.options.nccl.resolve())

    def sizes(self, usual: str) -> list[str]:
        return ["-b", "1K", "-e", self.options.maxbytes or usual, "-f", "4"]

    def output(self, command: list[str], **variables: str) -> str:
        return subprocess.run(
            command, env=os.environ | variables, stdout=subprocess.PIPE, text=True, timeout=PATIENCE, check=True
        ).stdout

    def bench(self, flags: str, largest: str = "256M", peer: bool = True, **variables: str) -> Json:
        """Later flags override earlier ones. A run without the peer is held against one that has it."""
        nccl = self.nccl()
        usual = "-n 20 -w 5 -G 10 --taper 4M --repeats 3 -T 5 --json"
        command = [self.tutti, "bench", *self.sizes(largest), *usual.split(), *flags.split()]
        versus = ["--vs", nccl] if peer else []
        for _ in range(STALLS + 1):
            run = subprocess.run(
                command + versus,
                env=os.environ | variables,
                capture_output=True,
                text=True,
                timeout=PATIENCE,
                check=False,
            )
            sys.stderr.write(run.stderr)
            if "NCCL has not finished" not in run.stderr:
                break
        run.check_returncode()
        return dict(json.loads(run.stdout))

    def sharing(self, ranks: int) -> dict[str, str]:
        gpus = self.output(["nvidia-smi", "-L"]).count("GPU ")
        return {name: os.environ.get(name, value) for name, value in ON_ONE_GPU.items() if gpus < ranks}

    def nccl_tests(self, collective: str, ranks: int, flags: str = "", hosts: int = 1, **variables: str) -> Json:
        """Gives the parts of bench's JSON that the tables read. Sockets vary, so across hosts it takes medians."""
        program = self.options.nccl_tests and self.options.nccl_tests / f"{collective}_perf"
        if not program or not program.is_file():
            raise SkippedError(f"it needs --nccl-tests with {collective}_perf")
        sizes = self.sizes("256M" if hosts == 1 else "64M")
        arguments = [str(program), *sizes, *f"-n 20 -w 5 -G 10 {flags}".split()]
        ours: dict[int, list[float]] = {}
        theirs: dict[int, list[float]] = {}
        for library, times in [(self.drop_in, ours), (self.nccl(), theirs)] * (1 if hosts == 1 else LAUNCHES):
            command = MPIRUN.split()
            for host in range(hosts):
                command += ["-np", str(ranks // hosts), "-x", f"LD_PRELOAD={library}"]
                command += ["-x", f"NCCL_HOSTID=host{host}"] * (hosts > 1) + [*arguments, ":"]
            table = self.output(command[:-1], **self.sharing(ranks), **variables)
            if not re.search(r"Out of bounds values *: 0 OK", table):
                raise ValueError(f"wrong results on {library}")
            for size, us in re.findall(r"^ *(\d+) +\d+ +\w+ +\w+ +-?\d+ +(\S+)", table, re.MULTILINE):
                times.setdefault(int(size), []).append(float(us))
        median = statistics.median
        results = [
            {"size": size, "out_of_place": {"time_us": median(ours[size]), "vs": {"time_us": median(theirs[size])}}}
            for size in ours
        ]
        return {"collective": collective, "results": results}

    def on_cpu(self, ranks: int, most_cores: int) -> Json:
        """Timings on a CPU vary from launch to launch, so each figure is the median of several."""
        if not shutil.which("mpicc"):
            raise SkippedError("it needs Open MPI's mpicc and mpirun")
        cores = sorted(os.sched_getaffinity(0))[:most_cores]
        if len(cores) < ranks:
            raise SkippedError(f"it needs {ranks} cores")
        peer = str(self.scratch / "libmpi_peer.so")
        self.output(["mpicc", "-O2", "-shared", "-fPIC", "-o", peer, str(HERE / "mpi_peer.c")])
        command = ["taskset", "-c", ",".join(map(str, cores)), *MPIRUN.split(), "-np", str(ranks)]
        command += [self.tutti, "bench", *self.sizes("64M"), "--vs", peer]
        command += ["-n", "100", "-w", "100", "--taper", "64K", "--repeats", "3", "-T", "60", "--json"]
        reports = [json.loads(self.output(command, TUTTI_DEVICE="cpu")) for _ in range(LAUNCHES)]
        for i, row in enumerate(reports[0]["results"]):
            launches = [report["results"][i]["out_of_place"] for report in reports]
            ours, theirs = (
                {key: statistics.median(each[key] for each in side) for key in ("time_us", "busbw")}
                for side in (launches, [each["vs"] for each in launches])
            )
            row["out_of_place"] = ours | {"vs": theirs}
            del row["in_place"]
        del reports[0]["speedup"], reports[0]["avg_busbw"]
        return dict(reports[0])

    def beside(self) -> Json:
        if not importlib.util.find_spec("torch"):
            raise SkippedError(f"it needs PyTorch in {sys.executable}")
        command = [sys.executable, str(HERE / "beside.py")]
        arguments = [str(self.scratch), f"Tutti={self.drop_in}", f"NCCL={self.nccl()}"]
        environment = os.environ | self.sharing(2) | {"TUTTI_TIMEOUT": "20", "CUDA_DEVICE_MAX_CONNECTIONS": "8"}
        ranks = [subprocess.Popen([*command, rank, *arguments], env=environment) for rank in "01"]
        try:
            if any(rank.wait(PATIENCE / 2) for rank in ranks):
                raise ValueError("a rank failed")
        finally:
            for rank in ranks:
                rank.kill()
        return dict(json.loads((self.scratch / "beside.json").read_text()))

    def runs(self) -> dict[str, Callable[[], Json]]:
        bench = self.bench
        runs: dict[str, Callable[[], Json]] = {}
        sweeps = {
            f"all_reduce.{ranks}.{kind}.{mode}": ("all_reduce", ranks, f"-d {kind} -G {launches}")
            for kind in ("float", "bfloat16")
            for mode, launches in (("graphs", 10), ("eager", 0))
            for ranks in (8, 4, 2)
        }
        sweeps |= {"registered": ("all_reduce", 8, "-R 2")} | {name: (name, 8, "") for name in OTHERS}
        for name, (collective, ranks, flags) in sweeps.items():
            runs[name] = partial(bench, f"{collective} --ranks {ranks} {flags}")
            runs[f"nccl-tests.{name}"] = partial(self.nccl_tests, collective, ranks, flags)
        runs["irregular.odd"] = partial(bench, "--ranks 8 --odd -u 1", peer=False)
        runs |= {f"irregular.{ranks}": partial(bench, f"--ranks {ranks}", peer=False) for ranks in (7, 3)}
        runs["group"] = partial(bench, "--ranks 8 -m 32 -e 32K -f 64", peer=False)
        for name in "all_reduce.2.float.graphs", "all_reduce.2.bfloat16.graphs", "all_gather", "alltoall", "broadcast":
            runs[f"unregistered.{name}"] = partial(self.nccl_tests, *sweeps[name], 1, NCCL_GRAPH_REGISTER="0")
        runs["ring"] = partial(bench, "--ranks 8", NCCL_ALGO="Ring")
        for ranks in 2, 8:
            runs[f"hosts.{ranks}"] = partial(self.nccl_tests, "all_reduce", ranks, "-G 0 -n 10 -w 2", hosts=2)
        runs |= {f"cpu.{ranks}": partial(self.on_cpu, ranks, cores) for ranks, cores in ((8, 16), (2, 2))}
        return runs | {"beside": self.beside}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the folder; a run replaces its own file there")
    parser.add_argument("only", nargs="*", default=["*"], help="patterns of the runs' names")
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--nccl", type=Path, help="a libnccl.so.2, of 2.30 or later if ranks share a GPU")
    parser.add_argument("--nccl-tests", type=Path, help="the folder of its programs, built with MPI")
    parser.add_argument("--maxbytes", help="the largest size")
    options = parser.parse_intermixed_args()
    for path in (
        options.build / "bin/tutti",
        options.nccl,
        options.nccl_tests and options.nccl_tests / "all_reduce_perf",
    ):
        if path and not path.is_file():
            parser.error(f"there is no file {path}")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    failed = []
    with tempfile.TemporaryDirectory() as scratch:
        runs = Comparison(options, Path(scratch)).runs()
        for pattern in options.only:
            if not fnmatch.filter(runs, pattern):
                parser.error(f"no run is named {pattern}; there are {', '.join(runs)}")
        options.results.mkdir(parents=True, exist_ok=True)
        for name in dict.fromkeys(name for pattern in options.only for name in fnmatch.filter(runs, pattern)):
            start, outcome, file = time.monotonic(), "done", options.results / f"{name}.json"
            try:
                file.write_text(json.dumps(runs[name](), indent=1))
            except SkippedError as reason:
                outcome = f"skipped, as {reason}"
            except (subprocess.SubprocessError, OSError, ValueError) as error:
                file.unlink(missing_ok=True)  # or an earlier run's figures would pass for this one's
                failed.append(name)
                outcome = f"FAILED: {error}"
            print(f"{name}: {outcome} ({time.monotonic() - start:.0f} s)", flush=True)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
