"""Plans from files: `tutti plan`, and `tutti bench -k FILE`, which checks their results on numbers."""

import json
import os
import random
import re
import unittest
from pathlib import Path
from xml.etree import ElementTree

import writers
from harness import TUTTI, CommandTest
from writers import msccl, mscclpp, step

SAMPLES = Path(os.environ.get("TUTTI_DATA", Path(__file__).resolve().parents[3] / "shared/data"))
SIZES = ("-b", 24, "-e", "2M", "-f", 41, "-n", 1, "-w", 0)


def without(ops, *places):
    return lambda rank: [[op for place, op in enumerate(ops(rank)) if place not in places]]


def can_go_wrong(blocks):
    """Tries every interleaving. A step is "write", "read", or +-s to signal or await semaphore s."""
    states = [(0,) * len(blocks)]
    seen = set(states)
    while states:
        places = states.pop()
        done = [each for block, place in zip(blocks, places) for each in block[:place]]
        nexts = {i: block[place] for i, (block, place) in enumerate(zip(blocks, places)) if place < len(block)}
        ready = [i for i, s in nexts.items() if isinstance(s, str) or s > 0 or done.count(-s) > done.count(s)]
        if (nexts and not ready) or ("read" in done and "write" not in done):
            return True
        fresh = {(*places[:i], places[i] + 1, *places[i + 1 :]) for i in ready} - seen
        seen |= fresh
        states += fresh
    return False


def semaphore_plan(blocks):
    def spell(each):
        if isinstance(each, int):
            return {"to" if each > 0 else "from": [f"signal[{abs(each)}]"]}
        source, target = ("input", "scratch") if each == "write" else ("scratch", "output")
        return {"from": [f"{source}[0]"], "to": [f"{target}[0]"]}

    listed = [{"rank": 0, "id": i, "steps": [spell(each) for each in block]} for i, block in enumerate(blocks)]
    return json.dumps(
        {"tutti_plan": 1, "collective": "reduce", "ranks": 1, "chunks": 1, "scratch": 1, "blocks": listed}
    )


class FilesTest(CommandTest):
    def write(self, name, text):
        path = self.folder / name
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    def assert_runs(self, path, collective="all_reduce", *flags):
        collective = collective.replace("all_to_all", "alltoall")
        rows = json.loads(self.tutti("bench", collective, "-k", path, "--json", *SIZES, *flags).stdout)["results"]
        self.assertGreaterEqual(len(rows), 3)
        for row in rows:
            self.assertEqual((row["out_of_place"]["wrong"], row["in_place"]["wrong"] or 0), (0, 0))
        return {row["algorithm"] for row in rows}

    def assert_refused(self, cases):
        paths = [self.write(f"{number}.plan", text) for number, (text, _) in enumerate(cases)]
        reports = json.loads(self.tutti("plan", "check", "--json", *paths, status=1).stdout)
        for path, report, (_, cause) in zip(paths, reports, cases):
            with self.subTest(cause):
                self.assertFalse(report["correct"])
                self.assertRegex(report["error"], f"{path.name}{cause}")

    def test_files_of_each_kind_run(self):
        files = {
            "ring.xml": writers.ring_all_reduce(3),
            "pair.xml": writers.pair_all_reduce(),
            "reading.json": mscclpp(without(writers.reading_ops)),
            "packets.json": mscclpp(without(writers.packet_ops), "LL"),
            "ports.json": mscclpp(writers.port_blocks, channel="port"),
            "groups.json": mscclpp(writers.group_blocks),
        }
        for name, text in files.items():
            with self.subTest(name):
                self.assertEqual(self.assert_runs(self.write(name, text)), {f"{name}-packets", f"{name}-staged"})

    def test_every_type_and_operator_is_right_in_a_plan(self):
        for name, size in (
            ("ring-packets", "5K"),
            ("tree-staged", "9K"),
            (self.write("r.xml", writers.ring_all_reduce(3)), 999),
        ):
            flags = ("--ranks", 3, "-d", "all", "-o", "all", "-b", size, "-e", size)
            self.assertNotIn("mesh", "".join(self.assert_runs(name, "all_reduce", *flags)))

    def test_the_root_is_found(self):
        for collective in ("broadcast", "reduce"):
            path = self.write("chain.xml", writers.chain(collective, 3, 2))
            self.assertIn('"root": 2', self.tutti("plan", "show", "--json", path).stdout)
            log = self.folder / "log"
            for root, used in ((2, True), (1, False)):
                variables = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "TUNING", "NCCL_DEBUG_FILE": log}
                out = self.tutti("bench", collective, "-k", path, "-r", root, "-t", 3, *SIZES, **variables).stdout
                self.assertEqual((" by chain.xml" in log.read_text(), "chain.xml-staged" in out), (used, used))
            self.assertIn("chain.xml-staged", self.assert_runs(path, collective))

    def test_rails_between_unequal_domains_run_from_the_editable_form(self):
        for name, collective in (("rail-tree", "all_reduce"), ("rail-ring", "reduce_scatter"), ("ring", "all_gather")):
            self.tutti("plan", "show", name, collective, "--domains", "3,2", "--json", "-o", "edited.json")
            self.assertIn("edited.json-staged", self.assert_runs(self.folder / "edited.json", collective))

    @unittest.skipUnless(SAMPLES.is_dir(), f"there are no public samples in {SAMPLES}")
    @unittest.skipIf(os.environ.get("SANITIZERS") == "thread", "they are too slow under ThreadSanitizer")
    def test_public_samples_are_proven_and_run(self):
        paths = sorted([*SAMPLES.glob("msccl-xml/*.xml"), *SAMPLES.glob("mscclpp-json/*.json")])
        for path, report in zip(paths, json.loads(self.tutti("plan", "check", "--json", *paths).stdout)):
            with self.subTest(path.name):
                self.assertIn(f"{path.name}-staged", self.assert_runs(path, report["collective"]))

    def test_a_file_reads_however_it_was_saved(self):
        xml, plan = writers.ring_all_reduce(2), mscclpp(without(writers.reading_ops))
        spellings = [
            b"\xef\xbb\xbf" + xml.replace("\n", "\r\n").encode(),
            xml.encode("utf-16"),
            '<?xml version="1.0"?>\n<!-- <tb> -->\n' + xml.replace("<tb ", '<note><step/></note><tb extra="1" '),
            xml.replace(' outofplace="1" minBytes="0" maxBytes="0"', "").replace('"', "'"),
            b"\xef\xbb\xbf" + plan.replace("\n", "\r\n").encode(),
            b'\n<?xml version="1.0"?><!-- gen.py --ngpus 2, by Ren\xe9 ---->' + xml.encode(),
            plan + " // the end",
            plan.replace('"size": 1', '"size": 1.0').replace("{", '{"max_message_size": 1e6,', 1),
            plan.replace('"ops"', "/* a ] \n */ 'o\\u0070s'").replace(
                '"id": 0', '"id": 7, "x": [-1.5e3, null,], "id": 0'
            ),
            "// a { comment\n\n" + plan + "\n\n",
        ]
        spellings.append(msccl("allreduce", 1, [[(-1, -1, [step("nop")])]], in_place=1))
        self.tutti("plan", "check", *(self.write(f"{i}.txt", text) for i, text in enumerate(spellings)))

    def test_a_faulty_algorithm_is_named_by_line_rank_block_and_step(self):
        ring = writers.ring_all_reduce(3)
        receives_first = [[(1 - r, 1 - r, [step("rrc"), step("s")])] for r in range(2)]
        flood = [[(1 - r, 1 - r, [step("s")] * 9 + [step("rrc")] * 9)] for r in range(2)]
        self.assert_refused(
            [
                (
                    ring.replace('srcoff="0"', 'srcoff="3"', 1),
                    r":4: rank 0, block 0, step 0: out of bounds.*input\[3\]",
                ),
                (ring.replace('srcoff="2"', 'srcoff="1"', 1), ":5: rank 0, block 0, step 1: wrong result"),
                (ring.replace('"rrs"', '"rcs"', 1), r":\d+: rank \d, block 0, step \d: wrong result.*of rank 0"),
                (ring.replace('"rcs"', '"r"', 1), r":17: rank 1, block 0, step 4: deadlock.*rank 0 never sends"),
                (ring.replace('"rrcs"', '"rrs"', 1), r":1: rank 0: wrong result: no step writes output\[1\]"),
                (ring.replace('cnt="1"', 'cnt="2"', 1), ":14: rank 1, block 0, step 1: it receives 1 chunks"),
                (ring.replace('dstbuf="o"', 'dstbuf="i"'), r":\d+: rank \d, block 0, step 2: it overwrites input"),
                (msccl("allreduce", 1, receives_first), ":4: rank 0, block 0, step 0: deadlock"),
                (msccl("allreduce", 1, flood), ":12: rank 0, block 0, step 8: deadlock: its channel is full"),
                (writers.pair_all_reduce((-1, -1)), r":\d+: rank \d, block 1, step 1: .*scratch\[0\]"),
                (writers.pair_all_reduce((0, 0)), ':9: rank 0, block 1, step 1: deadlock.*hasdep="0"'),
                (writers.pair_all_reduce((5, 0)), ":9: rank 0, block 1, step 1: deadlock.*does not exist"),
                (ring.replace("allreduce", "custom"), ": it has no deadlock or race, but .* no definition"),
            ]
        )

    def test_missing_synchronisation_is_found(self):
        def spare_acquire(rank):
            mover, adder = writers.port_blocks(rank)
            return [mover, [writers.op("sem_acquire", semaphore_ids=[0]), *adder]]

        at = r":\d+: rank \d, block \d, step \d: "
        self.assert_refused(
            [
                (mscclpp(without(writers.reading_ops, 0, 1)), at + "race.*before that rank has begun"),
                (mscclpp(without(writers.reading_ops, 2)), at + "race.*before that rank has begun"),
                (mscclpp(without(writers.reading_ops, 4)), at + "race.*after that rank has ended"),
                (mscclpp(without(writers.reading_ops, 5, 6)), at + "race.*after that rank has ended"),
                (mscclpp(without(writers.reading_ops, 5)), at + "deadlock"),
                (mscclpp(without(writers.reading_ops, 6)), at + "it sends a signal that rank . never waits for"),
                (mscclpp(without(writers.packet_ops, 0), "LL"), at + "deadlock.*packets"),
                (mscclpp(spare_acquire, channel="port"), at + "deadlock"),
                (mscclpp(writers.port_blocks, channel="port").replace('_value": 0', '_value": 1'), at),
                (mscclpp(writers.group_blocks).replace('threadblocks": 3', 'threadblocks": 4'), at + "deadlock"),
            ]
        )

    def test_shared_semaphores_are_proven_for_every_interleaving(self):
        sound = [[["write", 1], [1], [-1, -1, "read"]], [["write", 1, 1], [-1, "read"], [-1]]]
        sound.append([["write", 1, 2], [-2, 1], [-1, "read", -1]])
        cases = [*sound, [["write", "read", 1], [-1, 1], [-1]], [["write", 1, 1], [1], [-1, "read", -1, -1]]]
        draw = random.Random(1)
        for _ in range(300):
            blocks = [["write"], [], ["read"]]
            for semaphore in draw.choices((1, 1, 2), k=draw.randint(2, 4)):
                draw.choice(blocks).append(semaphore)
                waiter = draw.choice(blocks[1:])
                waiter.insert(draw.randint(0, len(waiter)), -semaphore)
            cases.append(draw.sample(blocks, 3))
        paths = [self.write(f"{i}.json", semaphore_plan(blocks)) for i, blocks in enumerate(cases)]
        reports = json.loads(self.tutti("plan", "check", "--json", *paths, status=1).stdout)
        passed = [blocks for blocks, report in zip(cases, reports) if report["correct"]]
        self.assertEqual(passed[: len(sound)], sound)
        self.assertEqual([blocks for blocks in passed if can_go_wrong(blocks)], [])

    def test_any_block_may_get_a_semaphores_first_value(self):
        def in_turn(rank):
            take, give = (writers.op(name, semaphore_ids=[0]) for name in ("sem_acquire", "sem_release"))
            put, add, unpack = writers.packet_ops(rank)
            return [[take, put, writers.op("nop"), give], [take, writers.op("nop"), add, unpack]]

        plan = mscclpp(in_turn, "LL")
        self.assert_refused([(plan.replace('_value": 0', '_value": 1'), r":\d+: rank 0, .*deadlock: it may take")])
        self.tutti("plan", "check", self.write("both.json", plan.replace('_value": 0', '_value": 2')))

    def test_a_malformed_file_is_named_by_line_and_cause(self):
        ring, plan = writers.ring_all_reduce(3), mscclpp(without(writers.reading_ops))
        own = self.tutti("plan", "show", "ring", "--json").stdout
        line = plan[: plan.index('"rres"')].count("\n")
        self.assert_refused(
            [
                ("", ":1: it is empty"),
                (ring[: ring.index('<gpu id="1"') + 9], ":11: bad XML: it ends too early"),
                (ring.replace("</tb>", "</gpu>", 1), ":9: bad XML: mismatched tag"),
                (ring.replace('"rrs"', '"ra"', 1), ':5: .*type="ra"'),
                (ring.replace(' cnt="1"', "", 1), ":4: <step> lacks the attribute cnt"),
                (ring.replace('send="1"', 'send="one"'), ':3: send="one"'),
                (ring.replace('ngpus="3"', 'ngpus="4"'), r":\d+: .*no <gpu> with the id 3"),
                ("<system/>", ":1: it is no MSCCL algorithm"),
                ('<!DOCTYPE algo [<!ENTITY a "aa">]>' + ring, ":1: it declares entities"),
                (ring.replace("</algo>", "<a>" * 100000), r":\d+: .*limit of 32 levels"),
                (plan[:200], r":\d+: bad JSON: it ends too early"),
                (plan + "}", r":\d+: bad JSON: there is more after its end"),
                ("[" * 100000, ":1: bad JSON: nesting too deep"),
                (plan.encode("utf-16"), ":1: .*nor is it JSON in UTF-8"),
                (writers.ring_all_reduce(2, low=9, high=5), ":1: its smallest size, 9 bytes, is above its largest, 5"),
                (plan.replace("{", '{"min_message_size": 9, "max_message_size": 5,', 1), ":1: its smallest size, 9 "),
                ("{}", ":1: it is no plan"),
                ("[" + "0," * (1 << 23) + "0,", ":1: it is past the limit of 8388608 values"),
                (ring.replace("<algo ", '<algo note="&" '), ":1: bad XML: .*at column 14"),
                (plan.replace("input_chunks", "inputChunks"), r":\d+: it has the layout of msccl-tools"),
                (plan.replace('"allreduce"', '"alreduce"'), ': .*its collective, "alreduce", has no definition'),
                (own.replace('"slots": 2', '"slots": 0'), ':7: "slots" is 0'),
                (own.replace('"slots": 2', '"slots": 2.5'), ':7: "slots" has the type double'),
                (own.replace('"slots": 2', '"slots": 2x'), ":7: bad JSON"),
                (plan.replace('"rres"', '"fuse"'), f':{line}: rank 0, block 0, step 3: there is no operation "fuse"'),
                (plan.replace('"index": 0', '"index": -1'), r':\d+: "index" is -1'),
                (own.replace('"tutti_plan": 1', '"tutti_plan": 2'), ":2: it has version 2"),
                (own.replace('"to"', '"too"', 1), ':14: "too" is unknown'),
                (own.replace("input[", "inptu[", 1), ":14: .* is no operand"),
            ]
        )

    def test_a_missing_or_endless_file_is_refused(self):
        errors = self.tutti("plan", "check", "missing.xml", "/dev/zero", self.folder, status=1).stderr
        self.assertRegex(errors, r"missing.xml: No such file.*\n.*limit of 64 MiB\n.*Is a directory")

    def test_a_plan_for_a_switch_is_correct_but_declined(self):
        path = self.write("nvls.json", mscclpp(without(writers.switch_ops), switch=True))
        self.assertIn("switch channels", self.tutti("plan", "check", path).stdout)
        self.assertIn("switch channels", self.tutti("bench", "-k", path, status=1).stderr)
        self.assertIn("switch channels", self.tutti("bench", "--ranks", 2, *SIZES, MSCCL_XML_FILES=path).stderr)

    def test_check_foresees_that_a_plan_has_too_many_chunks(self):
        for chunks, declined in (4096, None), (4097, "a rank sends or receives more than 4096 chunks"):
            steps = [
                {"from": ["input[0]"], "to": ["output[0]", "channel[0]@1"]},
                {"from": ["channel[0]@0"], "to": ["output[0]"]},
            ]
            blocks = [{"rank": rank, "steps": [{**each, "count": chunks}]} for rank, each in enumerate(steps)]
            plan = {"tutti_plan": 1, "collective": "broadcast", "ranks": 2, "chunks": chunks, "blocks": blocks}
            report = json.loads(self.tutti("plan", "check", "--json", self.write("a.json", json.dumps(plan))).stdout)
            self.assertEqual(report[0]["declined"], declined)

    def test_ranks_that_would_round_differently_get_a_warning(self):
        steps = [step(kind) for kind in ("s", "rrs", "rrs", "rrc")]
        rings = [[((r + 1) % 4, (r - 1) % 4, steps)] for r in range(4)]
        for text, warns in ((msccl("allreduce", 1, rings), True), (writers.ring_all_reduce(4), False)):
            errors = self.tutti("explain", "--ranks", 4, MSCCL_XML_FILES=self.write("a.xml", text)).stderr
            self.assertEqual("different orders" in errors, warns)

    def test_json_is_utf8_whatever_a_file_holds_or_is_called(self):
        latin = self.write(os.fsdecode(b"caf\xe9.xml"), writers.ring_all_reduce(2))
        cut = self.write("cut.xml", writers.ring_all_reduce(2).replace('"allreduce"', f'"a{"é" * 30}"'))
        reports = json.loads(self.tutti("plan", "check", "--json", latin, cut, status=1).stdout)
        self.assertEqual([report["correct"] for report in reports], [True, False])
        report = json.loads(self.tutti("explain", "--json", "-n", 2, "-b", 8, MSCCL_XML_FILES=latin).stdout)
        self.assertEqual(report["winner"], "caf?.xml-staged")

    def test_a_write_that_fails_is_an_error_and_keeps_the_old_file(self):
        path = self.write("mine.json", "precious")
        self.program = "sh"
        script = 'trap "" XFSZ; ulimit -f 1; exec "$0" plan show ring --json -o mine.json'
        self.assertIn("cannot write mine.json: File too large", self.tutti("-c", script, TUTTI, status=1).stderr)
        self.assertEqual((path.read_text(), list(self.folder.iterdir())), ("precious", [path]))
        for command in "explain", "plan check ring", "plan show ring":
            self.assertIn("No space", self.tutti("-c", f'exec "$0" {command} >/dev/full', TUTTI, status=1).stderr)

    def test_show(self):
        path = self.write("ключ<&.xml", writers.pair_all_reduce())
        text = self.tutti("plan", "show", path).stdout
        self.assertIn("the mesh is no plan", self.tutti("plan", "show", "mesh", "all_to_all", status=1).stderr)
        self.assertIn("rank 1, block 1\n  step 0   input[0] -> output[0]\n", text)
        self.assertIn("step 1   channel[0]@1 -> scratch[0]", text)
        picture = ElementTree.fromstring(self.tutti("plan", "show", "--svg", path).stdout)
        self.assertIn("ключ<&.xml", "".join(picture.itertext()))
        self.assertEqual(len(picture.findall("{*}g")), 8)
        self.assertEqual(len(picture.findall("{*}path")), 4)
        drawn = ElementTree.fromstring(self.tutti("plan", "show", "--svg", "rail-tree", "--domains", "4,4").stdout)
        self.assertLessEqual({"host 0", "host 1", "rank 7"}, set(drawn.itertext()))
        stored = [box[2].text.lstrip("+") for box in drawn.findall("{*}g") if box[1].get("stroke") == "black"]
        self.assertEqual(
            stored, [re.search(r"output\[(\d)", text)[1] for text in drawn.itertext() if "output[" in text]
        )
        self.assertEqual(sorted(stored), sorted("01234567" * 8))
        self.assertEqual(len(drawn.findall("{*}path[@stroke-width]")), 16)
        for source in (path, self.write("groups.json", mscclpp(writers.group_blocks))):
            first = self.tutti("plan", "show", "--json", source).stdout
            self.assertEqual(self.tutti("plan", "show", "--json", self.write("own.json", first)).stdout, first)


if __name__ == "__main__":
    unittest.main()
