"""The scripts of benchmarks/."""

import json
import os
import shutil
import sys
import unittest
from pathlib import Path

from harness import BUILD, DROP_IN, FAULTY_NCCL, CommandTest

SCRIPTS = Path(__file__).parents[2] / "benchmarks"


def sweep(collective, ours, theirs):
    rows = zip((1 << 10, 1 << 28), ours, theirs, strict=True)
    results = [{"size": size, "out_of_place": {"time_us": a, "vs": {"time_us": b}}} for size, a, b in rows]
    return {"collective": collective, "ranks": [{}] * 8, "notes": ["Ranks share a GPU"], "results": results}


class Compare(CommandTest):
    def script(self, name, *arguments, **rest):
        self.program = sys.executable
        return self.tutti("-B", SCRIPTS / name, "results", *arguments, "--build", BUILD, **rest)

    def test_tables_are_worked_out_and_the_rest_of_the_page_stays(self):
        times = {"product_us": 1250, "alone_us": 200, "beside_us": 300}
        limits = {"copy_gb_s": 1000, "kernel_us": 1.2}
        runs = {
            "all_reduce.8.float.graphs": sweep("all_reduce", (4, 4000), (32, 8000)),
            "broadcast": sweep("broadcast", (5, 2416), (5, 1208)),
            "nccl-tests.broadcast": sweep("broadcast", (5, 2000), (45, 500)),
            "unregistered.broadcast": sweep("broadcast", (5, 2000), (40, 4000)),
            "nccl-tests.reduce": sweep("reduce", (5, 1000), (20, 1000)),
            "irregular.7": sweep("all_reduce", (5, 3600), (1, 1)),
            "group": sweep("all_reduce", (0.5, 1), (1, 1)) | {"settings": {"agg_iters": 32}},
            "beside": {"side": 8192, "bytes": 1 << 26, "alone_us": 1000, "libraries": {"Tutti": times}} | limits,
        }
        (self.folder / "results").mkdir()
        for name, run in runs.items():
            (self.folder / f"results/{name}.json").write_text(json.dumps(run))
        page = self.folder / "page.md"
        kept = "<!-- table cpu -->\nold, µs\n<!-- end -->\n"
        kept += "<!-- table irregular -->\n| | 1K | 256M |\n| 7 | +1% | +2% |\n| 3 | +3% | +4% |\n<!-- end -->\n"
        page.write_text(f"Before\n<!-- table all-reduce -->\nold\n<!-- end -->\n{kept}", "utf-8")
        out = self.script("tables.py", page).stdout
        table = "| | 1K | 256M | Speed-up | Least |\n|---|---|---|---|---|\n"
        table += "| 8 ranks | 4.0 | 4000 | **4.00** | 2.00 |\n| … NCCL | 32.0 | 8000 | | |\n"
        self.assertEqual(page.read_text("utf-8"), f"Before\n<!-- table all-reduce -->\n{table}<!-- end -->\n{kept}")
        for row in (
            "| All-reduce, 8 ranks | 4.0 | 1.2 | 4000 | 2147 | 54% |",
            "| Broadcast | 5.0 | 1.2 | 2416 | 1208 | 50% |",
            "| Broadcast | 5.0 | 2416 | **0.71** | 0.50 | 1.50 | 0.25 |",
            "| Broadcast | 1.50 | 0.25 | 4.00 | 2.00 |",
            "| Reduce, in nccl-tests | 5.0 | 1000 | | | 2.00 | 1.00 |",
            "| 7 ranks against 8 | +25% | -10% |",
            "| 4.0 | 16.0 | 4.0 |",
            "| Tutti | 1250 | +25% | 200 | 300 |",
        ):
            self.assertIn(row, out)

    def test_a_run_is_plotted_and_a_failed_one_leaves_no_figures(self):
        name = "all_reduce.2.float.eager"
        out = self.script("compare.py", name, "nccl-tests.reduce", "--nccl", DROP_IN, "--maxbytes", "4K").stdout
        self.assertRegex(out, "eager: done .*\nnccl-tests.reduce: skipped")
        (self.folder / "page.md").write_text(f"![](images/{name}.svg)")
        self.assertIn("| 2 ranks, eager |", self.script("tables.py", "page.md").stdout)
        self.assertIn("all_reduce, 2 ranks", (self.folder / f"images/{name}.svg").read_text())
        self.script("compare.py", name, "--nccl", FAULTY_NCCL, "--maxbytes", "1K", status=1, FAULT="bit")
        self.assertEqual(list((self.folder / "results").iterdir()), [])

    def test_a_run_starts_again_only_if_nccl_stalled(self):
        fake = self.folder / "build/bin/tutti"
        fake.parent.mkdir(parents=True)
        self.program = sys.executable
        for library, status in ("NCCL", 0), ("Tutti", 1):
            once = f"mkdir {library} && echo {library} has not finished >&2 && exit 1"
            fake.write_text(f"#!/bin/sh\n{once}\necho {{}}\n")
            fake.chmod(0o755)
            result = self.tutti("-B", SCRIPTS / "compare.py", "results", "ring", "--nccl", fake, status=status)
            self.assertIn(f"{library} has not finished", result.stderr)

    @unittest.skipUnless(shutil.which("mpicc.openmpi") and len(os.sched_getaffinity(0)) > 1, "it needs Open MPI")
    def test_beside_open_mpi(self):
        self.script("compare.py", "cpu.2", "--maxbytes", "1K")
        report = json.loads((self.folder / "results/cpu.2.json").read_text())
        self.assertEqual((report["libraries"][1]["name"], report["ok"]), ("Open MPI", True))
