"""tutti doctor, on machines that are folders."""

import json
import os
import re
import shutil
import struct
import unittest
from pathlib import Path

from harness import BUILD, DROP_IN, TUTTI, CommandTest

FAKE_LINKS = BUILD / "tests/cli/libfake_links.so"
LOST_SUMS = BUILD / "tests/cli/liblost_sums.so"
STAND_IN, STAND_IN_HIP = BUILD / "lib/standin", BUILD / "lib/standin_hip"
OTHER_NCCL = BUILD / "tests/cli/libother_nccl.so"
CHECKS = "versions nccl settings limits transfers pci-tree iommu acs bar fine-grain gpudirect imex interfaces adapters"
NVIDIA, AMD = 0x10DE, 0x1002
ROOT_PORT, SWITCH_PORT, GPUS = "0000:00:01.0", "0000:01:00.0", ("0000:02:00.0", "0000:02:01.0")


def config_space(acs_control=None, loop=False):
    """Error reporting comes first, and ACS after it."""
    space = bytearray(4096)
    following = 0x100 if loop else 0 if acs_control is None else 0x148
    struct.pack_into("<I", space, 0x100, following << 20 | 1 << 16 | 0x01)
    struct.pack_into("<IHH", space, 0x148, 1 << 16 | 0x0D, 0x5F, acs_control or 0)
    return bytes(space)


class Doctor(CommandTest):
    def setUp(self):
        super().setUp()
        self.root = self.folder / "a machine [*]"
        (self.root / "sys/bus/pci/devices").mkdir(parents=True)

    def write(self, path, content=""):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else content.encode() + b"\n")

    def set(self, device, file, content):
        self.write(f"sys/bus/pci/devices/{device}/{file}", content)

    def add_device(self, chain, vendor, kind):
        place = "devices/pci0000:00/" + "/".join(chain)
        self.write(f"sys/{place}/vendor", f"{vendor:#06x}")
        self.write(f"sys/{place}/class", f"{kind:#08x}")
        (self.root / "sys/bus/pci/devices" / chain[-1]).symlink_to(f"../../../{place}")

    def add_gpus(self, vendor=NVIDIA, count=2):
        for chain in [ROOT_PORT], [ROOT_PORT, SWITCH_PORT]:
            self.add_device(chain, 0x1000, 0x060400)
            self.set(chain[-1], "config", config_space())
        self.add_device(["0000:00:02.0"], 0x1A03, 0x030000)  # the console's
        for gpu in GPUS[:count]:
            self.add_device([ROOT_PORT, SWITCH_PORT, gpu], vendor, 0x120000 if vendor == AMD else 0x030200)
            self.set_bar(gpu, 128 << 30)

    def set_bar(self, gpu, size):
        regions = [(0xFA000000, 16 << 20), (1 << 44, size), (0, 1), (1 << 45, 32 << 20), (0, 1), (0, 1), (0, 1)]
        regions.append((1 << 46, 1 << 40))  # its virtual functions'
        self.set(gpu, "resource", "\n".join(f"{at:#018x} {at + n - 1:#018x} {0x14220C:#018x}" for at, n in regions))

    def add_adapter(self, name, state="4: ACTIVE", rate="400 Gb/sec (4X NDR)"):
        self.write(f"sys/class/infiniband/{name}/ports/1/state", state)
        self.write(f"sys/class/infiniband/{name}/ports/1/rate", rate)

    def findings(self, *arguments, status=0, **variables):
        variables.setdefault("NCCL_CONF_FILE", os.devnull)
        done = self.tutti("doctor", "--json", "--root", self.root, *arguments, status=status, **variables)
        report = json.loads(done.stdout)
        self.assertEqual(report["version"], 1)
        for finding in report["findings"]:
            self.assertEqual(finding["remedy"] is None, finding["level"] == "ok", finding)
        return report["findings"]

    def expect(self, check, level, *parts, **variables):
        """All the check's findings are ok, or just one is not. One of that level holds all the parts."""
        findings = self.findings(check, status=int(level == "problem"), **variables)
        self.assertEqual([f["level"] for f in findings if f["level"] != "ok"], [level] * (level != "ok"), findings)
        texts = [f"{f['text']} {f['remedy']}" for f in findings if f["level"] == level]
        self.assertTrue(any(all(part in text for part in parts) for text in texts), texts)
        return texts[0]

    def test_every_check_reports_and_nothing_is_changed(self):
        log = self.folder / "a job's log"
        log.write_text("precious")
        before = sorted(self.folder.rglob("*"))
        findings = self.findings(NCCL_DEBUG="INFO", NCCL_DEBUG_FILE=log)
        self.assertEqual(" ".join(dict.fromkeys(f["check"] for f in findings)), CHECKS)
        self.assertEqual((sorted(self.folder.rglob("*")), log.read_text()), (before, "precious"))

    def test_text_and_usage(self):
        self.add_gpus()
        self.set_bar(GPUS[0], 256 << 20)
        out = self.tutti("doctor", "bar", "acs", "--root", self.root).stdout
        self.assertRegex(out, r"^ok +acs .*\nwarning +bar .*\n +-> Turn on .*\n\nProblems: 0. Warnings: 1.")
        self.assertIn(CHECKS.replace(" ", ", "), self.tutti("doctor", "--help").stdout)
        self.assertIn("no check 'pulse'", self.tutti("doctor", "pulse", status=2).stderr)
        self.assertIn("a folder", self.tutti("doctor", "--root", "nowhere", status=2).stderr)

    def test_a_check_that_hangs_is_given_up_and_the_next_runs(self):
        self.add_gpus()
        (self.root / f"sys/bus/pci/devices/{GPUS[0]}/iommu_group").mkdir()
        os.mkfifo(self.root / f"sys/bus/pci/devices/{GPUS[0]}/iommu_group/type")
        findings = self.findings("--timeout", 1, "iommu", "bar", status=1)
        self.assertEqual(findings[0]["text"], "The check did not finish within 1 s")
        self.assertEqual([f["check"] for f in findings], ["iommu", "bar"])

    def test_one_gpu_needs_nothing_of_the_bus_and_a_hidden_bus_is_unchecked(self):
        self.add_gpus(count=1)
        self.set_bar(GPUS[0], 256 << 20)
        self.expect("bar", "ok", "one GPU")
        self.add_adapter("mlx5_0")
        shutil.rmtree(self.root / "sys/bus")
        for _ in "absent", "empty":
            for check in "iommu", "acs", "bar", "gpudirect":
                self.expect(check, "unchecked", "/sys/bus/pci/devices")
            (self.root / "sys/bus/pci/devices").mkdir(parents=True, exist_ok=True)

    def test_a_pci_tree_that_is_unknown_is_a_problem_where_it_matters(self):
        """The stand-in for NVML has its GPUs at bus ids that no machine's sysfs shows."""
        gpus = {"LD_LIBRARY_PATH": BUILD / "tests/topo/nvml", "FAKE_GPUS": 2}
        self.expect("pci-tree", "note", "abcd:10:00.0, abcd:11:00.0", "NUMA", FAKE_LINKS="switch", **gpus)
        self.expect("pci-tree", "problem", "paths between GPUs", "NCCL_TOPO_FILE", **gpus)
        self.add_adapter("mlx5_0")
        self.expect("pci-tree", "problem", "GPUDirect RDMA is off", FAKE_LINKS="switch", **gpus)
        devices = '<pci busid="abcd:10:00.0"/><pci busid="abcd:11:00.0"/>'
        self.write("host.xml", f'<system><cpu numaid="0">{devices}</cpu></system>')
        gpus.update(NCCL_TOPO_FILE=self.root / "host.xml", NCCL_TOPO_DUMP_FILE="dump.xml")
        self.expect("pci-tree", "ok", "are known", **gpus)
        self.assertFalse((self.folder / "dump.xml").exists())
        self.write("dev/infiniband/uverbs0")
        shutil.rmtree(self.root / "sys/class")
        self.expect("pci-tree", "problem", "the RDMA adapters", **gpus)
        self.write("host.xml", "<system>")
        self.expect("pci-tree", "problem", "host.xml:2", **gpus)

    def test_iommu(self):
        self.add_gpus()
        self.expect("iommu", "ok")
        self.set(GPUS[1], "iommu_group/reserved_regions", "")
        self.expect("iommu", "unchecked", GPUS[1])
        self.set(GPUS[1], "iommu_group/type", "identity")
        self.expect("iommu", "ok")
        for kind in "DMA", "DMA-FQ":
            self.set(GPUS[1], "iommu_group/type", kind)
            self.assertNotIn(GPUS[0], self.expect("iommu", "warning", GPUS[1], "iommu=pt"))

    def test_acs(self):
        self.add_gpus()
        for config in config_space(0), config_space(0x01), config_space(loop=True), bytes(256):
            self.set(SWITCH_PORT, "config", config)
            self.expect("acs", "ok")
        self.set(SWITCH_PORT, "config", config_space(0x1D))
        text = self.expect("acs", "warning", "setpci")
        self.assertEqual((text.count(SWITCH_PORT), text.count(ROOT_PORT)), (1, 0))
        self.set(SWITCH_PORT, "config", bytes(64))
        self.expect("acs", "unchecked", SWITCH_PORT, "sudo")

    def test_bar(self):
        self.add_gpus()
        self.expect("bar", "ok", "128 GiB")
        self.set_bar(GPUS[1], 256 << 20)
        self.expect("bar", "warning", f"{GPUS[1]} (256 MiB)", "Resizable BAR")
        self.set(GPUS[1], "resource", "")
        self.expect("bar", "unchecked", GPUS[1])

    def test_amd(self):
        self.add_gpus(AMD)
        self.expect("fine-grain", "note", "xGMI", HSA_FORCE_FINE_GRAIN_PCIE=0)
        self.expect("fine-grain", "ok", HSA_FORCE_FINE_GRAIN_PCIE=1)
        self.expect("versions", "warning", "AMD GPUs cannot be used", "ROCm", HIP_VISIBLE_DEVICES=-1)
        if (STAND_IN_HIP / "libamdhip64.so").exists():
            self.expect("versions", "ok", "Tutti can use: 3", LD_LIBRARY_PATH=STAND_IN_HIP, STANDIN_GPUS=3)

    def test_gpus_that_cannot_be_used(self):
        self.add_gpus()
        findings = self.findings("versions", status=1, CUDA_VISIBLE_DEVICES="")
        self.assertIn("modprobe nvidia", findings[-2]["remedy"])
        self.write("sys/module/nvidia/version", "580.65.06")
        self.expect("versions", "problem", "GPUs cannot be used", CUDA_VISIBLE_DEVICES="")
        self.expect("transfers", "unchecked", "does not use: 2")

    def test_gpudirect(self):
        self.add_gpus()
        self.expect("gpudirect", "ok", "Does not matter")
        self.add_adapter("mlx5_0")
        self.expect("gpudirect", "unchecked")
        for module, kernel, level in (
            ("", "6.8.0", "warning"),
            ("Open ", "5.4.0-1", "warning"),
            ("Open ", "5.15.0", "ok"),
        ):
            self.write("proc/driver/nvidia/version", f"NVRM version: NVIDIA UNIX {module}Kernel Module  580.65.06")
            self.write("proc/sys/kernel/osrelease", kernel)
            self.expect("gpudirect", level, "dma-buf")
        self.write("sys/module/nvidia_peermem/version")
        self.expect("gpudirect", "ok", "peermem")

    def test_imex(self):
        self.expect("imex", "ok")
        self.write("proc/devices", "Character devices:\n234 nvidia-caps-imex-channels")
        self.expect("imex", "note", "NVreg_CreateImexChannel0")
        self.write("dev/nvidia-caps-imex-channels/channel0")
        self.expect("imex", "ok", "channel0")

    def test_interfaces(self):
        self.expect("interfaces", "unchecked")
        self.write("sys/class/net/lo/operstate", "unknown")
        self.write("sys/class/net/ib0/operstate", "down")
        self.expect("interfaces", "note", "but loopback")
        self.write("sys/class/net/eth10/operstate", "up")
        for choice in "", "eth", "ib,eth1", "=eth10", "^docker,lo", "^=eth1,lo":
            self.expect("interfaces", "ok", "eth10", NCCL_SOCKET_IFNAME=choice)
        for choice in "ib0", "=eth1", "^eth,lo", ",", 'a"b\\':
            self.expect("interfaces", "warning", f"={choice} matches no", NCCL_SOCKET_IFNAME=choice)
        self.expect("interfaces", "warning", "=a??b", NCCL_SOCKET_IFNAME="a\x1b\udcffb")

    def test_adapters(self):
        self.expect("adapters", "ok", "no RDMA adapter")
        self.add_adapter("mlx5_0")
        self.expect("adapters", "warning", "/dev/infiniband")
        self.write("dev/infiniband/uverbs0")
        self.expect("adapters", "ok", "mlx5_0:1 (400 Gb/s)")
        self.write("lib/libibverbs.so.1")
        self.expect("adapters", "warning", "will use TCP", "rdma-core", LD_LIBRARY_PATH=self.root / "lib")
        self.expect("adapters", "warning", "matches no", NCCL_IB_HCA="mlx4")
        self.add_adapter("mlx5_1", rate="100 Gb/sec (4X EDR)")
        self.expect("adapters", "warning", "from 100 to 400")
        self.expect("adapters", "ok", NCCL_IB_HCA="=mlx5_0:1")
        self.add_adapter("mlx5_1", state="1: DOWN")
        self.expect("adapters", "note", "Not active: mlx5_1:1")

    def test_limits(self):
        self.program = self.folder / "limited"
        self.program.write_text(f'#!/bin/bash\nulimit -n 200 && ulimit -Sn 100 -l 32 && exec "{TUTTI}" "$@"\n')
        self.program.chmod(0o755)
        files, locked = self.findings("limits")
        self.assertEqual((files["level"], files["text"]), ("warning", "A process may open 200 files"))
        self.assertIn("32 KiB", locked["text"])
        self.assertEqual(locked["level"], "note")
        self.add_adapter("mlx5_0")
        self.assertEqual(self.findings("limits")[1]["level"], "warning")

    def test_which_nccl(self):
        self.expect("nccl", "ok", str(DROP_IN), LD_PRELOAD=DROP_IN)
        self.expect("nccl", "note", str(DROP_IN), "PyTorch", LD_LIBRARY_PATH=DROP_IN.parent)
        self.expect("nccl", "problem", "ignores", LD_PRELOAD=self.folder / "libnccl.so.2")
        other = shutil.copy(OTHER_NCCL, self.folder / "libnccl.so.2")
        self.expect("nccl", "note", str(other), "21805", "not Tutti", LD_LIBRARY_PATH=self.folder)
        self.expect("nccl", "warning", str(other), "not Tutti", LD_PRELOAD=f"{other}:{DROP_IN}")
        self.add_gpus(AMD)
        self.expect("nccl", "note", "lib/tutti/librccl.so.1", LD_LIBRARY_PATH=DROP_IN.parent)

    def test_settings(self):
        self.expect("settings", "ok", TUTTI_TIMEOUT=600, NCCL_COMM_BLOCKING=0, NCCL_GRAPH_MIXING_SUPPORT=1)
        self.expect("settings", "problem", "TUTTI_DEVICE=tpu", TUTTI_DEVICE="tpu")
        self.expect("settings", "warning", "TUTTI_TIMEOUT=5", TUTTI_TIMEOUT=5)
        self.expect("settings", "warning", "TUTTI_TIMEOUT=soon", TUTTI_TIMEOUT="soon")
        self.expect("settings", "warning", "no setting TUTTI_TIMEOTU", TUTTI_TIMEOTU=5)
        self.expect("settings", "warning", "NCCL_DEBUG=loud", NCCL_DEBUG="loud")
        self.expect("settings", "warning", "CUDA_LAUNCH_BLOCKING=1", CUDA_LAUNCH_BLOCKING=1)
        self.expect("settings", "note", "No effect", "NCCL_BUFFSIZE", NCCL_BUFFSIZE=1)
        self.expect("settings", "warning", "NCCL_IB_DISABLE=1", "TCP", NCCL_IB_DISABLE=1)
        self.assertIn("'fast' is unknown", self.findings("settings", status=1, NCCL_PROTO="fast")[0]["text"])
        self.expect("settings", "warning", "ignores TUTTI_TUNING_FILE", TUTTI_TUNING_FILE="nowhere")
        self.expect("settings", "problem", "MSCCL_ALGO_DIR", MSCCL_ALGO_DIR="nowhere")
        self.assertNotIn("hush", str(self.findings("settings", TUTTI_JOB="hush")))
        self.write("nccl.conf", b"\xef\xbb\xbf# ours\r\nNCCL_P2P_DISABLE = 1\r\n")
        self.expect("settings", "warning", "NCCL_P2P_DISABLE=1", "nccl.conf:2", NCCL_CONF_FILE=self.root / "nccl.conf")

    def test_transfers(self):
        self.expect("transfers", "ok", "two ranks on the CPU", NCCL_COMM_BLOCKING=0)
        self.expect("transfers", "problem", "TUTTI_DEVICE", TUTTI_DEVICE="cuda", CUDA_VISIBLE_DEVICES="")
        lost, rest = self.findings("transfers", status=1, LD_PRELOAD=FAKE_LINKS)
        self.assertEqual(lost["text"], "GPU 1 and GPU 2: 512 of 512 words arrived damaged at the second")
        self.assertIn("between 2 of 3 pairs", rest["text"])

    @unittest.skipUnless((STAND_IN / "libcuda.so.1").exists(), "this build has no CUDA")
    def test_transfers_that_take_a_detour(self):
        gpus = {"TUTTI_DEVICE": "cuda", "LD_LIBRARY_PATH": STAND_IN, "STANDIN_GPUS": 2}
        self.expect("transfers", "ok", "1 of 1 pairs", **gpus)
        self.expect("transfers", "warning", "GPU 0 and GPU 1", "host memory", "IOMMU", STANDIN_FAULT="lose", **gpus)
        self.expect("transfers", "warning", "no peer access", STANDIN_ISLAND=1, **gpus)

    def test_the_full_report(self):
        out = self.tutti("doctor", "--full", "-e", "1K", "iommu", TUTTI_JOB="hush").stdout
        self.assertRegex(out, r"ok +sweep +all_reduce of every type and operator: no wrong element in 72 cases")
        self.assertRegex(out, r"ok +speed +all_reduce, \d ranks on CPU: [\d.]+ us for 1 KiB")
        text = (self.folder / "tutti-report.json").read_text()
        self.assertNotIn("hush", text)
        runs = json.loads(text)["runs"]
        self.assertEqual([run["passed"] for run in runs], [True] * 22)
        self.assertEqual(len({run["results"]["collective"] for run in runs[1:]}), 10)
        self.assertIn("Init COMPLETE", " ".join(runs[-5]["log"]))

    def test_a_run_that_finds_wrong_elements(self):
        report = self.folder / "out.json"
        findings = self.findings("speed", "-e", "1K", "--report", report, status=1, LD_PRELOAD=LOST_SUMS)
        self.assertEqual([f["level"] for f in findings], ["problem"] + ["ok"] * 4)
        self.assertRegex(findings[0]["text"], "tutti bench all_reduce .* failed: .*first wrong result")
        self.assertGreater(json.loads(report.read_text())["runs"][0]["results"]["wrong"], 0)
        self.assertIn("'absent/out'", self.tutti("doctor", "--full", "--report", "absent/out", status=1).stderr)


class Troubleshooting(unittest.TestCase):
    def test_every_message_in_the_manual_is_one_that_the_library_has(self):
        project = Path(__file__).parents[2]
        source = "".join(re.sub(r'"\s+"', "", file.read_text()) for file in project.glob("src/**/*.[ch]"))
        manual = (project / "docs/troubleshooting.md").read_text()
        cells = re.findall(r"^\| (.*?) \|", manual, re.MULTILINE)
        messages = [message for cell in cells for message in re.findall("`(.*?)`", cell)]
        self.assertGreater(len(messages), 50)
        for message in messages:
            pattern = ".*".join(re.escape(part.strip()) for part in message.split("…"))
            self.assertTrue(re.search(pattern, source), message)
