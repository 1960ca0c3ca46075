"""The readers' time and memory follow the size of their input. Time is the processor's, which load does not change."""

import json
import resource
import struct
import subprocess

from harness import PATIENCE, TUTTI, environment
from hosts import TopoTest, cpu, shapes, system
from writing import FIRST_SEQUENCE, HEADER, US, bank, call

MIB = 1 << 20
LARGEST_PUBLIC_TOPOLOGY = 14169


def address(number):
    return f"{number:04x}:00:00.0"


def device(number, *children, kind="0x030200"):
    return f'<pci busid="{address(number)}" class="{kind}">{"".join(children)}</pci>\n'


class CappedTest(TopoTest):
    def capped(self, *arguments, mib=64, seconds=3, status=0, stdout=subprocess.PIPE, **variables):
        def limit():
            resource.setrlimit(resource.RLIMIT_AS, (mib * MIB, mib * MIB))
            resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))

        result = subprocess.run(
            [TUTTI, *arguments],
            env=environment(**variables),
            cwd=self.folder,
            preexec_fn=limit,
            stdout=stdout,
            stderr=subprocess.PIPE,
            text=True,
            timeout=PATIENCE,
            check=False,
        )
        self.assertEqual(result.returncode, status, result.stderr[-500:])
        return result


class Topology(CappedTest):
    def test_a_ring_of_gpus_of_ten_times_the_largest_public_file(self):
        count = 600
        links = [[f'<xgmi target="{address((i + d) % count)}"/>' for d in (1, 2, 3, 4, 5, 6)] for i in range(count)]
        text = system(cpu(0, *(device(i, f'<gpu dev="{i}">', *links[i], "</gpu>") for i in range(count))))
        self.assertGreater(len(text), 10 * LARGEST_PUBLIC_TOPOLOGY)
        report = json.loads(self.capped("topo", "--json", self.write("a.xml", text), mib=48, seconds=6).stdout)
        self.assertEqual(shapes(report), [(count, 1, "xgmi", False)])
        self.assertEqual(report["gpus"][0]["paths"][300]["relays"], 49)

    def test_the_most_switches_and_links(self):
        chain = [device(i, f'<pcilink target="{address(i + 1)}"/>', kind="0x060400") for i in range(1, 8000)]
        ends = [device(0, f'<pcilink target="{address(1)}"/>', device(9000)), device(8000, device(9001))]
        report = json.loads(self.capped("topo", "--json", self.write("a.xml", system(cpu(0, *chain, *ends)))).stdout)
        self.assertEqual(shapes(report), [(2, 1, "pcie-tree", False)])

    def test_the_deepest_switches(self):
        def branch(first):
            text = "".join(device(first + i) for i in range(256))
            for number in range(first + 256, first + 315):
                text = device(number, f'<pcilink target="{address(number)}"/>', text, kind="0x060400")
            return text

        name = self.write("a.xml", system(cpu(0, branch(0), branch(1000))))
        self.assertIn("512 GPUs across a CPU", self.capped("topo", name).stdout)

    def test_long_values(self):
        for name, value in ("affinity", "0," * 2000 + "1"), ("host_hash", "0" * 4000 + "{:x}"):
            text = system(*(cpu(i, more=f'{name}="{value.format(i)}"') for i in range(1000)))
            report = json.loads(self.capped("topo", "--json", self.write("a.xml", text)).stdout)
            self.assertEqual(len(report["cpus"]), 1000)

    def test_an_endless_file_is_refused(self):
        self.assertIn("limit of 4 MiB", self.capped("topo", "/dev/zero", status=1, seconds=1).stderr)


class Conf(CappedTest):
    def explain(self, name):
        return self.capped("explain", "--hosts", "2", NCCL_CONF_FILE=name)

    def warnings(self, name):
        return self.capped("bench", "-t", "1", "-b", "8", "-e", "8", "-n", "1", mib=256, NCCL_CONF_FILE=name).stderr

    def test_the_last_line_of_the_largest_file_counts(self):
        last = "NCCL_ALGO=ring\n"
        for filler in "A=1\n", "word\n":
            lines = (MIB - len(last)) // len(filler)
            result = self.explain(self.write("a.conf", filler * lines + last))
            self.assertIn(f"NCCL_ALGO=ring (a.conf:{lines + 1})", result.stdout)

    def test_bad_lines_are_summed_up(self):
        name = self.write("/".join(["a folder" * 20] * 4) + "/a.conf", "word\n" * 200000)
        warnings = self.warnings(name)
        self.assertEqual(warnings.count("the line is not NAME=VALUE"), 20)
        self.assertIn("199980 more lines are not NAME=VALUE", warnings)

    def test_an_endless_file_is_skipped(self):
        self.assertIn("larger than 1 MiB", self.warnings("/dev/zero"))


class Results(CappedTest):
    def test_a_thousand_rows(self):
        results = json.loads(self.tutti("bench", "-t", 1, "-b", 8, "-e", 8, "-n", 1, "--json").stdout)
        results["results"] = [{**results["results"][0], "size": 8 + i} for i in range(1000)]
        self.capped("bench", "--from", self.write("a.json", json.dumps(results)), "--plot", "a.svg")
        self.assertIn("all_reduce, 1 rank", (self.folder / "a.svg").read_text())


class Traces(CappedTest):
    def write_trace(self, number, body, communicator=1, rank=0, size=1, teams=1, shift=5, host="a"):
        texts = ["cpu", host, host, host, "", "", "first\nsecond\n"]
        numbers = [1, 1, communicator, FIRST_SEQUENCE, 0, 10**18, rank, size, 100, 0, teams, shift]
        header = HEADER.pack(b"TuttiTrc", *numbers, *(text.encode() for text in texts)).ljust(4096, b"\0")
        self.write(f"trace/{number}.tutti-trace", header + body)

    def summary(self, **limits):
        return json.loads(self.capped("trace", "--json", "-o", "/dev/null", "trace", **limits).stdout)

    def test_files_whose_headers_promise_the_most(self):
        for i in range(100):
            self.write_trace(i, struct.pack("<Q56x", 1 << 24) * 3, communicator=i, size=1 << 20, teams=0, shift=24)
        missing = "\n".join(self.summary()["missing"])
        self.assertEqual(missing.count(f"{3 << 24} records of rank 0 are cut off"), 100)
        self.assertEqual(missing.count(f"rank 8 and {(1 << 20) - 9} more"), 100)

    def test_many_hosts(self):
        count = 1000
        body = bank([[], [], []]) + bank([call(1, US, 2 * US)])
        for i in range(count):
            self.write_trace(i, body, communicator=i // 2, rank=i % 2, size=2, host=f"node{i:06}")
        summary = self.summary()
        self.assertEqual([len(summary[key]) for key in ("communicators", "clocks")], [count // 2] * 2)
