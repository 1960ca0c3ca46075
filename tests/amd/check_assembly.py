"""Checks the assembly of the kernels for one AMD GPU, by the rules of LLVM's memory model for it.

check_assembly.py FILE.s...
"""

import re
import sys
import unittest
from collections import defaultdict
from pathlib import Path

TEXT = "".join(Path(name).read_text() for name in sys.argv[1:])
del sys.argv[1:]
TARGET = re.search(r'\.amdgcn_target "[\w-]*--(gfx\w+)', TEXT)[1]

# How an instruction says that its scope is the system. A store on gfx90a has no way to, and needs none.
if TARGET == "gfx90a":
    WRITE_BACK, INVALIDATE, LOAD_SCOPE, STORE_SCOPE = "buffer_wbl2", "buffer_invl2", " glc", ""
else:
    WRITE_BACK, INVALIDATE, LOAD_SCOPE, STORE_SCOPE = (
        "buffer_wbl2 sc0 sc1",
        "buffer_inv sc0 sc1",
        " sc0 sc1",
        " sc0 sc1",
    )

DRAINED = re.compile(r"s_waitcnt .*vmcnt\(0\)")
STORE = re.compile(r"(global|flat)_store_")
JUMP = re.compile(r"s_c?branch")
LOAD = re.compile(r"(global|flat)_load_")


class Kernel:
    def __init__(self, name, body):
        self.name = name
        self.code = []
        self.loops = defaultdict(list)  # by header: the instructions that are in no deeper loop
        label = loop = None
        for line in body.splitlines():
            if block := re.match(r"\.L(BB\w+):|; %bb\.", line):
                label, loop = block[1], None
            if inside := re.search(r"in Loop: Header=(BB\w+)", line):
                loop = inside[1]
            elif re.search(r"This (Inner )?Loop Header", line):
                loop = label
            elif re.match(r"\t[a-z]", line):
                self.code.append(line.strip())
                if loop:
                    self.loops[loop].append(line.strip())

    def places(self, start):
        return [i for i, instruction in enumerate(self.code) if instruction.startswith(start)]

    def first(self, places, *patterns):
        return next(self.code[i] for i in places if any(pattern.match(self.code[i]) for pattern in patterns))

    def after(self, place, *patterns):
        return self.first(range(place + 1, len(self.code)), *patterns)

    def before(self, place, *patterns):
        return self.first(range(place - 1, -1, -1), *patterns)

    def hot_loops(self):
        return [loop for loop in self.loops.values() if count(loop, "global_load_dwordx4") >= 8]


def count(instructions, start):
    return sum(instruction.startswith(start) for instruction in instructions)


def in_flight(instructions, start):
    """The most that follow each other with no wait for all earlier ones between."""
    return max(count(run.splitlines(), start) for run in DRAINED.split("\n".join(instructions)))


LARGE = ("staged", "unrolled_staged", "unrolled_ragged", "unrolled_traced", "unrolled_direct", "plan", "p2p")
KERNELS = [
    Kernel(*found)
    for found in re.findall(r"^(?:ncclDevKernel_)?(tutti_\w+):(.*?)^\.Lfunc_end", TEXT, re.MULTILINE | re.DOTALL)
    if "s_trap" not in found[1]  # left out by TUTTI_FEW_KERNELS
]


class Assembly(unittest.TestCase):
    def each(self, *kinds):
        for kind in kinds:
            kernels = [kernel for kernel in KERNELS if re.match(f"tutti_{kind}(?!_small|_upload)", kernel.name)]
            self.assertTrue(kernels, f"there is no {kind} kernel")
            yield from kernels

    def test_a_release_writes_back_and_waits_before_its_store(self):
        for kernel in self.each(*LARGE):
            self.assertTrue(kernel.places("buffer_wbl2"), kernel.name)
            for place in kernel.places("buffer_wbl2"):
                self.assertEqual(kernel.code[place], WRITE_BACK, kernel.name)
                self.assertRegex(kernel.after(place, DRAINED, STORE, JUMP), DRAINED, kernel.name)

    def test_an_acquire_waits_for_its_load_and_invalidates(self):
        for kernel in self.each(*LARGE):
            self.assertTrue(kernel.places("buffer_inv"), kernel.name)
            for place in kernel.places("buffer_inv"):
                self.assertEqual(kernel.code[place], INVALIDATE, kernel.name)
                self.assertRegex(kernel.before(place, DRAINED, LOAD), DRAINED, kernel.name)
                # A full fence belongs to no load, and begins with a write-back.
                start = kernel.before(place, LOAD, re.compile("buffer_wbl2"))
                self.assertRegex(start, f"^(global_load_dwordx2 .*{LOAD_SCOPE}|{WRITE_BACK})$", kernel.name)

    def test_every_wave_finishes_its_stores_before_a_barrier(self):
        for kernel in self.each(*LARGE):
            self.assertTrue(kernel.places("ds_add_rtn_u64"), f"{kernel.name} has no barrier for a team")
            for place in kernel.places(("s_barrier", "ds_add_rtn_u64")):
                self.assertRegex(kernel.before(place, DRAINED, STORE), DRAINED, kernel.name)

    def test_packets_go_past_the_caches(self):
        for kernel in self.each("unrolled_packets", "packets", "batch", "plan"):
            for start, scope in (("global_load_dwordx2", LOAD_SCOPE), ("global_store_dwordx2", STORE_SCOPE)):
                second_words = [line for line in kernel.code if line.startswith(start) and "offset:8" in line]
                self.assertTrue(any(line.endswith("offset:8" + scope) for line in second_words), kernel.name)

    def test_large_calls_keep_wide_loads_and_stores_in_flight(self):
        for kernel in self.each(*LARGE):
            for start in ("global_load_dwordx4", "global_store_dwordx4"):
                self.assertGreaterEqual(max(in_flight(loop, start) for loop in kernel.loops.values()), 4, kernel.name)
            for loop in kernel.hot_loops():
                self.assertGreaterEqual(in_flight(loop, "global_load_dwordx4"), 4, kernel.name)

    def test_hot_loops_do_not_spill(self):
        for kernel in self.each(*LARGE):
            spills = [line for loop in kernel.hot_loops() for line in loop if re.search("scratch_|Folded", line)]
            self.assertEqual(spills, [], kernel.name)

    def test_loops_that_poll_for_packets_do_not_spill(self):
        for kernel in self.each("unrolled_packets", "packets"):
            polls = [loop for loop in kernel.loops.values() if in_flight(loop, "global_load_dwordx2") >= 4]
            self.assertTrue(polls, kernel.name)
            self.assertEqual([line for loop in polls for line in loop if "Folded" in line], [], kernel.name)

    def test_nothing_is_called(self):
        for kernel in KERNELS:
            self.assertEqual(kernel.places("s_swappc"), [], kernel.name)

    def test_waves_have_64_lanes(self):
        self.assertEqual(set(re.findall(r"\.wavefront_size: +(\d+)", TEXT)), {"64"})


if __name__ == "__main__":
    unittest.main()
