#!/usr/bin/env python3
"""Turns the results of compare.py into tables, and prints them. In a page, it replaces what stands between each
`<!-- table NAME -->` and `<!-- end -->`, and draws anew each plot `images/RUN.svg` that the page shows."""

import argparse
import json
import re
import statistics
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Json = dict[str, Any]
Rows = list[list[str]]

ALL_REDUCES = {
    f"all_reduce.{ranks}.{kind}.{mode}": f"{ranks} ranks{kind_title}{mode_title}"
    for kind, kind_title in (("float", ""), ("bfloat16", ", bfloat16"))
    for mode, mode_title in (("graphs", ""), ("eager", ", eager"))
    for ranks in (8, 4, 2)
} | {"registered": "8 ranks, registered", "ring": "8 ranks, `NCCL_ALGO=Ring`"}
OTHERS = {
    "all_gather": "All-gather",
    "reduce_scatter": "Reduce-scatter",
    "alltoall": "All-to-all",
    "broadcast": "Broadcast",
    "reduce": "Reduce",
    "sendrecv": "Send and receive",
}
HOSTS = {"hosts.2": "2 hosts of 1 rank", "hosts.8": "2 hosts of 4 ranks"}
CPUS = {"cpu.8": "8 ranks", "cpu.2": "2 ranks"}
IRREGULAR = {
    "irregular.odd": ("Odd counts, one element off alignment, against even ones", "all_reduce.8.float.graphs"),
    "irregular.7": ("7 ranks against 8", "all_reduce.8.float.graphs"),
    "irregular.3": ("3 ranks against 4", "all_reduce.4.float.graphs"),
}

# Every rank of the others reads and writes the whole size.
HALF_TRAFFIC = {"all_gather", "reduce_scatter", "broadcast", "reduce"}


def figure(us: float) -> str:
    return f"{us:.1f}" if us < 99.95 else f"{us:.0f}"


def size_name(size: int) -> str:
    return f"{size >> 20}M" if size >= 1 << 20 else f"{round(size / 1024)}K"


def ours(run: Json) -> list[float]:
    return [row["out_of_place"]["time_us"] for row in run["results"]]


def theirs(run: Json) -> list[float]:
    return [row["out_of_place"]["vs"]["time_us"] for row in run["results"]]


def speedups(run: Json) -> list[float]:
    return [peer / own for own, peer in zip(ours(run), theirs(run))]


def sizes(run: Json) -> list[str]:
    return [size_name(row["size"]) for row in run["results"]]


def markdown(heading: Iterable[str], rows: Rows) -> str:
    top = list(heading)
    if any(len(row) != len(top) for row in rows):
        raise SystemExit("the runs differ in their sizes: measure them all with one --maxbytes")
    lines = ["|" + "".join(f" {cell} |" if cell else " |" for cell in line) for line in (top, *rows)]
    return "\n".join([lines[0], "|---" * len(top) + "|", *lines[1:]])


def summary(run: Json, mark: str = "") -> list[str]:
    if not run:
        return ["", ""]
    return [f"{mark}{statistics.geometric_mean(speedups(run)):.2f}{mark}", f"{min(speedups(run)):.2f}"]


def sweeps(runs: dict[str, Json], titles: dict[str, str], peer: str) -> str:
    names = [name for name in titles if name in runs]
    if not names:
        return ""
    confirmed = any(f"nccl-tests.{name}" in runs for name in titles)
    more = ["In nccl-tests", "Least"] if confirmed else []
    rows = []
    for name, title in titles.items():
        own, confirmation = runs.get(name, {}), runs.get(f"nccl-tests.{name}", {})
        if run := own or confirmation:
            ratios = summary(own, "**") + (summary(confirmation) if confirmed else [])
            rows.append([title if own else f"{title}, in nccl-tests", *map(figure, ours(run)), *ratios])
            rows.append([f"… {peer}", *map(figure, theirs(run)), *[""] * len(ratios)])
    return markdown(["", *sizes(runs[names[0]]), "Speed-up", "Least", *more], rows)


def limits(runs: dict[str, Json]) -> str:
    """On one GPU, a call takes at least a kernel's time, and a copy's for the bytes that all ranks read and write."""
    titles = {name: f"All-reduce, {ALL_REDUCES[name]}" for name in [*list(ALL_REDUCES)[:3], "registered"]} | OTHERS
    rows: Rows = []
    for name, title in titles.items():
        run = runs.get(name)
        if not run or "beside" not in runs or not any("share a GPU" in note for note in run["notes"]):
            continue
        ranks, last = len(run["ranks"]), sizes(run)[-1]
        copies = (ranks + 1) / 2 if run["collective"] in HALF_TRAFFIC else ranks
        floor = copies * run["results"][-1]["size"] / runs["beside"]["copy_gb_s"] / 1e3
        small, large = ours(run)[0], ours(run)[-1]
        figures = small, runs["beside"]["kernel_us"], large, floor
        rows.append([title, *map(figure, figures), f"{floor / large:.0%}"])
    if not rows:
        return ""
    copy = f"Copying at {runs['beside']['copy_gb_s']:.0f} GB/s"
    return markdown(["", "1K", "A kernel that writes one word", last, copy, "Share of that speed"], rows)


def unregistered(runs: dict[str, Json]) -> str:
    titles = {name: f"All-reduce, {title}" for name, title in ALL_REDUCES.items()} | OTHERS
    rows = [
        [title, *summary(runs.get(f"nccl-tests.{name}", {})), *summary(runs[f"unregistered.{name}"])]
        for name, title in titles.items()
        if f"unregistered.{name}" in runs
    ]
    return (
        markdown(["In nccl-tests", "Speed-up", "Least", "With `NCCL_GRAPH_REGISTER=0`", "Least"], rows) if rows else ""
    )


def irregular(runs: dict[str, Json]) -> str:
    rows = []
    for name, (title, regular) in IRREGULAR.items():
        if name in runs and regular in runs:
            heading = ["Time, against the regular case", *sizes(runs[regular])]
            rows.append([title, *(f"{a / b - 1:+.0%}" for a, b in zip(ours(runs[name]), ours(runs[regular])))])
    return markdown(heading, rows) if rows else ""


def group(runs: dict[str, Json]) -> str:
    if "group" not in runs or "all_reduce.8.float.graphs" not in runs:
        return ""
    calls, one = runs["group"]["settings"]["agg_iters"], ours(runs["all_reduce.8.float.graphs"])[0]
    whole = calls * ours(runs["group"])[0]
    return markdown(
        ["One all-reduce of 1K", f"A group of {calls}", "Ratio"], [[figure(one), figure(whole), f"{whole / one:.1f}"]]
    )


def beside(runs: dict[str, Json]) -> str:
    if "beside" not in runs:
        return ""
    run = runs["beside"]
    rows = [["Nothing", figure(run["alone_us"]), "", "", ""]]
    for name, times in run["libraries"].items():
        slowdown = f"{times['product_us'] / run['alone_us'] - 1:+.0%}"
        rows.append(
            [name, figure(times["product_us"]), slowdown, figure(times["alone_us"]), figure(times["beside_us"])]
        )
    product, all_reduce = f"A product of {run['side']}³ in bfloat16", f"An all-reduce of {size_name(run['bytes'])}"
    return markdown(["Beside", product, "Slowdown", f"{all_reduce}, alone", "And beside it"], rows)


def cells_in(table: str) -> int:
    return len(re.findall(r"\| [^|\n]+(?= \|)", table))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("page", type=Path, nargs="?")
    parser.add_argument("--build", type=Path, default=Path("build"))
    options = parser.parse_args()
    runs = {file.stem: json.loads(file.read_text()) for file in options.results.glob("*.json")}
    if not runs:
        parser.error(f"{options.results} has no results")
    tables = {
        "all-reduce": sweeps(runs, ALL_REDUCES, "NCCL"),
        "others": sweeps(runs, OTHERS, "NCCL"),
        "unregistered": unregistered(runs),
        "limits": limits(runs),
        "irregular": irregular(runs),
        "group": group(runs),
        "beside": beside(runs),
        "hosts": sweeps(runs, HOSTS, "NCCL"),
        "cpu": sweeps(runs, CPUS, "Open MPI"),
    }
    print("\n\n".join(f"<!-- table {name} -->\n{table}\n<!-- end -->" for name, table in tables.items() if table))
    if not options.page:
        return

    def replace(found: re.Match[str]) -> str:
        if found[1] not in tables:
            parser.error(f"{options.page} asks for the table {found[1]}; there are {', '.join(tables)}")
        table = tables[found[1]]
        if not table or cells_in(table) < cells_in(found[0]):
            print(f"The table {found[1]} stays as it was: the results lack some of its figures", file=sys.stderr)
            return found[0]
        return f"<!-- table {found[1]} -->\n{table}\n<!-- end -->"

    text = re.sub(r"<!-- table (\S+) -->.*?<!-- end -->", replace, options.page.read_text("utf-8"), flags=re.DOTALL)
    options.page.write_text(text, "utf-8")
    for name in sorted(set(re.findall(r"\(images/([\w.-]+)\.svg\)", text)) & set(runs)):
        plot = options.page.parent / f"images/{name}.svg"
        plot.parent.mkdir(exist_ok=True)
        command = [options.build / "bin/tutti", "bench", "--from", options.results / f"{name}.json", "--plot", plot]
        subprocess.run(command, check=True)


if __name__ == "__main__":
    main()
