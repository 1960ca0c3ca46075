"""The readers and the checker take time and memory in proportion to a file, and refuse one past a limit at once."""

import json
import os
import unittest

import writers
from harness import TUTTI, CommandTest

# Ten times the largest public plan, an all-pairs all-reduce of RCCL's.
LARGE = 6_700_000
MEMORY_KIB = 200 << 10
SECONDS = 10


def own_form(collective, ranks, chunks, blocks, **more):
    plan = {"tutti_plan": 1, "collective": collective, "ranks": ranks, "chunks": chunks, "blocks": blocks, **more}
    return json.dumps(plan)


def repeated(start, item, end):
    return start + item * (LARGE // len(item)) + end


def long_blocks(chunks):
    """One block receives every chunk, and after a single wait another adds them all."""

    def blocks(rank):
        sends = [writers.step("s", f"i{i}") for i in range(chunks)]
        receives = [writers.step("r", target=f"o{i}", awaited=1) for i in range(chunks)]
        adds = [writers.step("nop", after=(1, chunks - 1))]
        adds += [writers.step("re", f"i{i}", f"o{i}") for i in range(chunks)]
        return [(1 - rank, -1, sends), (-1, 1 - rank, receives), (-1, -1, adds)]

    return writers.msccl("allreduce", chunks, [blocks(0), blocks(1)])


def long_reads(pairs):
    """Between two handshakes, one block reduces many chunks in its peer's buffer."""

    def blocks(rank):
        ops = writers.reading_ops(rank)
        places = ([f"i{2 * i + rank}", f"I{2 * i + rank}"] for i in range(pairs))
        return [[*ops[:3], *(writers.op("rres", both, both) for both in places), *ops[4:]]]

    plan = json.loads(writers.mscclpp(blocks))
    for gpu in plan["gpus"]:
        gpu["input_chunks"] = gpu["output_chunks"] = 2 * pairs
    return json.dumps(plan, separators=",:")


@unittest.skipIf(os.environ.get("SANITIZERS"), "a sanitizer needs far more memory and time")
class LimitsTest(CommandTest):
    def capped(self, *arguments, memory=MEMORY_KIB, **more):
        """The time is the processor's, so that load does not count."""
        self.program = "sh"
        return self.tutti("-c", f'ulimit -v {memory}; ulimit -t {SECONDS}; exec "$0" "$@"', TUTTI, *arguments, **more)

    def write(self, text):
        (self.folder / "file").write_text(text)
        return "file"

    def test_large_plans_are_proven(self):
        for name, text in (
            ("a ring", writers.ring_all_reduce(180)),
            ("long blocks", long_blocks(17000)),
            ("long reads", long_reads(15000)),
            ("our own form", self.tutti("plan", "show", "ring", "--ranks", 215, "--json").stdout),
        ):
            with self.subTest(name):
                self.assertGreater(len(text), LARGE)
                report = json.loads(self.capped("plan", "check", "--json", self.write(text)).stdout)
                self.assertTrue(report[0]["correct"])

    def test_the_built_in_plan_with_the_most_chunks_for_its_size_reads_back(self):
        self.tutti("plan", "show", "bruck", "all_gather", "--ranks", 1024, "--json", "-o", "file")
        text = json.dumps(json.loads((self.folder / "file").read_text()), separators=",:")
        self.capped("plan", "check", self.write(text), memory=2 * MEMORY_KIB)

    def test_large_files_of_any_shape_are_refused_for_their_fault(self):
        keys = "".join(f'"{i:x}":0,' for i in range(LARGE // 10))
        attributes = "".join(f'a{i:x}="" ' for i in range(LARGE // 10))
        ring = writers.ring_all_reduce(2)
        for text, cause in (
            (repeated('{"gpus":[', "{} ,", "{}]}"), '"collective" is missing'),
            (repeated('{"gpus":[', "0,", "0]}"), '"collective" is missing'),
            (repeated('{"gpus":[', '{"":[0]},', "0]}"), '"collective" is missing'),
            (repeated('{"gpus":[', "[[[[]]]],", "0]}"), "limit of 2097152 objects and arrays"),
            (repeated('{"tutti_plan":"', "\\n", '"}'), "has the type string"),
            (f'{{{keys}"tutti_plan":1}}', '"0" is unknown'),
            (ring.replace("<tb ", f"<tb {attributes}", 1), ":3: a tag is past the limit of 64 KiB"),
            (repeated('<algo name="', ">", '"/>'), ":1: a tag is past the limit of 64 KiB"),
            (ring.replace("</algo>", repeated("", "<a/>", "")), "it ends too early"),
        ):
            with self.subTest(cause, start=text[:20]):
                self.assertIn(cause, self.capped("plan", "check", self.write(text), status=1).stderr)

    def test_a_small_file_cannot_name_millions_of_chunks(self):
        for chunks, status in (200_000, 0), (4_000_000, 1):
            copy = {"from": ["input[0]"], "to": ["output[0]"], "count": chunks}
            path = self.write(own_form("reduce", 1, chunks, [{"rank": 0, "steps": [copy]}]))
            errors = self.capped("plan", "check", path, status=status).stderr
        self.assertIn("8000000 chunks or signals, past the limit of 1048576 for a file of its size", errors)

    def test_a_file_past_the_size_limit_is_not_read(self):
        os.truncate(self.folder / self.write("{"), (64 << 20) + 1)
        self.assertIn("limit of 64 MiB", self.capped("plan", "check", "file", status=1, memory=40 << 10).stderr)

    def test_a_large_tuning_table_is_followed(self):
        question = "explain", "--json", "-n", 2, "-b", "1K"
        hardware = json.loads(self.tutti(*question).stdout)["hardware"]
        row = {"collective": "all_reduce", "max_bytes": 8, "algorithm": "tree-staged"}
        rows = [row] * (LARGE // len(json.dumps(row))) + [{**row, "max_bytes": 1024, "algorithm": "ring-staged"}]
        table = self.write(json.dumps({"tutti_tuning": 1, "ranks": 2, "hardware": hardware, "choices": rows}))
        report = self.capped(*question, TUTTI_TUNING_FILE=table, memory=MEMORY_KIB // 2).stdout
        self.assertEqual(json.loads(report)["winner"], "ring-staged")


if __name__ == "__main__":
    unittest.main()
