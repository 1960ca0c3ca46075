"""Discovery, on machines made of a stand-in for NVML and a folder for sysfs."""

import json
import os
import platform
import shutil
import subprocess
import unittest
from pathlib import Path
from xml.etree import ElementTree

from harness import BUILD, PATIENCE, environment
from hosts import TopoTest, bus, column, cpu, nearest, pci, shapes, system

NVML = BUILD / "tests/topo/nvml"
BRIDGE, GPU, ADAPTER = "0x060400", "0x030200", "0x020700"


class Discovery(TopoTest):
    def setUp(self):
        super().setUp()
        self.add_sockets()
        self.write("broken/libnvidia-ml.so.1", "")

    def add_pci(self, chain, numa, kind, root="pci0000:00", **files):
        """`chain` has the bridges above the device, and then the device."""
        folder = "/".join(["devices", root, *map(bus, chain)])
        cores = {-1: "f", 0: "3", 1: "c"}[numa]
        self.add_to_sysfs(folder, numa_node=numa, local_cpus=cores, vendor="0x10de", **{"class": kind}, **files)
        link = self.folder / "sys/bus/pci/devices" / bus(chain[-1])
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(f"../../../{folder}")

    def add_sockets(self):
        """Two of two cores, each with a switch that holds two GPUs and an adapter. A third NUMA node is only memory."""
        for numa, cores in enumerate(["3", "c", "0"]):
            self.add_to_sysfs(f"devices/system/node/node{numa}", cpumap=cores)
        self.add_to_sysfs("devices/system/node", online="0-2")
        for numa in range(2):
            switch = [128 + 8 * numa, 129 + 8 * numa]
            for depth in 1, 2:
                self.add_pci(switch[:depth], numa, BRIDGE)
            for port, leaf in enumerate([16 + 2 * numa, 17 + 2 * numa, 64 + numa], switch[1] + 1):
                self.add_pci([*switch, port], numa, BRIDGE)
                self.add_pci([*switch, port, leaf], numa, GPU if leaf < 64 else ADAPTER)

    def hide(self, folder):
        shutil.rmtree(self.folder / "sys" / folder)

    def discover(self, dump="dump.xml", *start, **fake):
        variables = {f"FAKE_{name.upper()}": value for name, value in fake.items()}
        result = subprocess.run(
            [BUILD / "bin/discover_at", "sys", dump, *start],
            env=environment(LD_LIBRARY_PATH=NVML, **variables),
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
            check=False,
        )
        self.assertEqual(result.returncode, 0, result.stderr)
        self.warning = result.stderr
        return dump

    def add_to_sysfs(self, folder, device=None, **files):
        for name, value in files.items():
            self.write(f"sys/{folder}/{name}", f"{value}\n")
        if device:
            (self.folder / "sys/bus/pci/devices" / device).mkdir(parents=True, exist_ok=True)
            (self.folder / "sys" / folder).mkdir(parents=True, exist_ok=True)
            (self.folder / "sys" / folder / "device").symlink_to(self.folder / "sys/bus/pci/devices" / device)

    def add_rdma(self, name, number, state="4: ACTIVE"):
        self.add_to_sysfs(f"class/infiniband/{name}", device=bus(number))
        self.add_to_sysfs(f"class/infiniband/{name}/ports/1", state=state, rate="200 Gb/sec (4X HDR)")

    def test_a_whole_machine(self):
        self.add_rdma("mlx5_0", 64)
        self.add_rdma("mlx5_1", 65)
        self.add_pci([70], 0, ADAPTER)
        self.add_rdma("mlx5_2", 66, state="1: DOWN")
        self.add_to_sysfs("class/net/ib0", device=bus(64), operstate="up", speed=200000)
        self.add_to_sysfs("class/net/eth0", device=f"{bus(70)}/virtio1", operstate="up", speed=-1)
        self.add_to_sysfs("class/net/eth1", device=bus(71), operstate="down")
        self.add_to_sysfs("class/net/docker0", operstate="up")
        self.add_pci([136, 137, 139], 1, BRIDGE, max_link_speed="8.0 GT/s PCIe", max_link_width=16)
        self.add_pci([136, 137, 139, 19], 1, GPU, max_link_speed="32.0 GT/s PCIe", max_link_width=8)

        report = self.report(self.discover(gpus=4, links="pairs"))
        self.assertEqual(column(report["cpus"], "cores"), ["0-1", "2-3"])
        self.assertEqual(column(report["switches"], "bus_id"), [bus(129), bus(137)])
        self.assertEqual(column(report["gpus"], "numa"), [0, 0, 1, 1])
        self.assertEqual(column(report["gpus"], "uplink_gb_per_s"), [24, 24, 24, 6])
        self.assertEqual(report["gpus"][0]["name"], 'Stand-in "GPU" <&>')
        self.assertEqual(report["gpus"][2]["paths"][3], {"link": "nvlink", "links": 4, "relays": 0, "gb_per_s": 80})
        self.assertEqual(shapes(report), [(4, 1, "cross-numa", False)])
        ports = {entry["name"]: (entry["bus_id"], entry["port_gb_per_s"]) for entry in report["adapters"]}
        self.assertEqual(ports, {"mlx5_0": (bus(64), 25), "mlx5_1": (bus(65), 25), "eth0": (bus(70), None)})
        self.assertEqual(nearest(report), ["mlx5_0", "mlx5_0", "mlx5_1", "mlx5_1"])
        self.assertEqual(column(report["gpus"] + report["adapters"], "hidden"), [False] * 7)

    @unittest.skipUnless(platform.machine() == "x86_64", "only x86 has CPUID")
    def test_the_dump_names_the_cpu_as_nccl_does(self):
        lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
        facts = {name.strip(): value.strip() for name, _, value in lines}
        family = int(facts["cpu family"])
        found = ElementTree.parse(self.folder / self.discover()).find("cpu")
        self.assertEqual(
            [found.get(name) for name in ("vendor", "familyid", "modelid")],
            [facts["vendor_id"], str(min(family, 15) + 16 * max(family - 15, 0)), facts["model"]],
        )

    def test_switches_below_switches_and_devices_on_root_ports(self):
        self.add_pci([128, 129, 131, 150], 0, BRIDGE)
        self.add_pci([128, 129, 131, 150, 151, 17], 0, GPU)
        self.add_pci([160, 18], 0, GPU)
        self.add_pci([19], 1, GPU, root="LNXSYSTM:00/VMBUS:00/47505500-0001/pciabcd:13")
        report = self.report(self.discover(gpus=4))
        self.assertEqual(column(report["switches"], "bus_id"), [bus(129), bus(150)])
        self.assertEqual(column(report["gpus"][0]["paths"], "link"), ["self", "pcie-tree", "host-bridge", "cross-numa"])

    def test_a_device_without_a_numa_node_is_near_all_cores(self):
        self.add_pci([16], -1, GPU)
        self.assertEqual(column(self.report(self.discover(gpus=2))["gpus"], "cores"), ["0-3", "0-1"])
        self.hide("devices/system/node/node1")
        self.assertEqual(column(self.report(self.discover(gpus=2))["gpus"], "numa"), [0, 0])

    def test_hidden_numa_nodes_are_known_from_the_devices(self):
        self.hide("devices/system")
        self.write("start.xml", system(cpu(1, pci(18, kind=GPU))))
        self.assertEqual(column(self.report(self.discover(gpus=4))["gpus"], "cores"), ["0-1", "0-1", "2-3", "2-3"])
        report = self.report(self.discover("dump.xml", "start.xml", gpus=3))
        self.assertEqual(column(report["gpus"], "cores"), ["0-1", "0-1", "2-3"])

    def test_a_hidden_pci_tree_is_named_unless_a_file_gives_it(self):
        self.discover("whole.xml", gpus=4)
        self.hide("bus")
        result = self.tutti("topo", self.discover(gpus=4))
        self.assertIn("hides 4 of the devices", result.stderr)
        self.assertEqual(result.stdout.count("place unknown"), 4)
        gpus = self.report("dump.xml")["gpus"]
        self.assertEqual([(entry["hidden"], entry["cores"]) for entry in gpus], [(True, None)] * 4)
        self.assertEqual(self.report(self.discover("dump.xml", "whole.xml", gpus=4))["gpus"][3]["cores"], "2-3")
        self.assertEqual(self.tutti("topo", "dump.xml").stderr, "")

    def test_without_nvml_gpus_still_have_their_places(self):
        self.add_rdma("mlx5_0", 64)
        self.add_rdma("mlx5_1", 65)
        report = self.report(self.discover())
        self.assertEqual(column(report["gpus"], "cores"), ["0-1", "0-1", "2-3", "2-3"])
        self.assertEqual(nearest(report), ["mlx5_0", "mlx5_0", "mlx5_1", "mlx5_1"])
        self.assertEqual(column(report["domains"], "assumed"), [True])

    def test_a_file_that_says_nothing_is_as_none(self):
        expected = self.report(self.discover(gpus=4))
        texts = ["", "\r\n \t\n", "\ufeff", "<!-- off -->\n", '<?xml version="1.0"?>\n', "<system/>", system()]
        for name in os.devnull, *(self.write(f"{i}.xml", text) for i, text in enumerate(texts)):
            self.assertEqual((self.report(self.discover("dump.xml", name, gpus=4)), self.warning), (expected, ""))
        for name, cause in ("none", "does not exist"), ("0.xml/a", "does not exist"), ("sys", "is a folder"):
            self.assertEqual(self.report(self.discover("dump.xml", name, gpus=4)), expected)
            self.assertIn(f"NCCL_TOPO_FILE={name} {cause}", self.warning)
        self.assertIn("does not exist", self.tutti("topo", NCCL_TOPO_FILE="none").stderr)

    def test_dev_null_turns_off_every_setting_that_names_a_file(self):
        names = "NCCL_TOPO_FILE NCCL_TOPO_DUMP_FILE NCCL_CONF_FILE NCCL_DEBUG_FILE MSCCL_XML_FILES MSCCL_ALGO_DIR"
        settings = dict.fromkeys([*names.split(), "TUTTI_TUNING_FILE", "TUTTI_TRACE"], os.devnull)
        self.assertEqual(self.tutti("bench", "--ranks", 2, "-b", 8, "-e", 8, "-n", 1, **settings).stderr, "")

    def test_a_container_without_a_pci_tree_and_with_many_gpus(self):
        self.hide("")
        self.add_to_sysfs("class/net/lo", operstate="unknown")
        self.add_to_sysfs("class/net/eth0", operstate="up", speed=10000)
        report = self.report(self.discover(gpus=100, links="switch", lost=7))
        self.assertIn("GPU 7", self.warning)
        self.assertEqual(column(report["gpus"], "device"), [i for i in range(100) if i != 7])
        self.assertEqual(shapes(report), [(99, 1, "nvlink", True)])
        self.assertEqual(column(report["adapters"], "name"), ["eth0"])
        self.assertEqual(report["gpus"][0]["uplink_gb_per_s"], 223.56)

    def test_xgmi(self):
        nodes = "class/kfd/kfd/topology/nodes"
        self.add_to_sysfs(f"{nodes}/0", properties="cpu_cores_count 4\nsimd_count 0")
        self.add_to_sysfs(f"{nodes}/5", name="hidden from this container")
        for a in range(4):
            facts = (
                f"simd_count 440\nsimd_per_cu 4\ngfx_target_version 90010\nlocation_id {(16 + a) << 8}\ndomain 43981"
            )
            self.add_to_sysfs(f"{nodes}/{a + 1}", properties=facts)
            weights = {b + 1: 30 if a ^ b == 1 else 15 for b in range(5) if b != a}
            for node, weight in {0: 15, **weights}.items():
                link = f"type 11\nnode_to {node}\nweight {weight}"
                self.add_to_sysfs(f"{nodes}/{a + 1}/io_links/{node}", properties=link)
        report = self.report(self.discover())
        self.assertEqual(column(report["gpus"], "name"), ["gfx90a"] * 4)
        self.assertEqual(column(report["gpus"][0]["paths"], "relays"), [0, 1, 0, 0])
        self.assertEqual(shapes(report), [(4, 1, "xgmi", False)])
        self.assertEqual(report["domains"][0]["gpus"], [0, 2, 1, 3])
        self.assertEqual(ElementTree.parse(self.folder / "dump.xml").getroot().get("version"), "2")

    def test_a_skeleton_stands_and_is_filled_in(self):
        self.add_rdma("mlx5_0", 64)
        leaves = [f'<pci busid="{bus(16)}"/>', pci(64, kind="0x020700"), pci(30, kind="0x030200")]
        self.write("start.xml", system(cpu(1, pci(200, *leaves))))
        report = self.report(self.discover("dump.xml", "start.xml", gpus=2, links="switch"))
        self.assertEqual(column(report["gpus"], "bus_id"), [bus(16), bus(17)])
        self.assertEqual(column(report["gpus"], "cores"), ["2-3", "0-1"])
        self.assertEqual([(entry["name"], entry["switch"]) for entry in report["adapters"]], [("mlx5_0", 0)])
        self.assertEqual(shapes(report), [(2, 1, "nvlink", True)])
        self.assertEqual(column(report["domains"], "assumed"), [False])

    def tray(self, name, **fake):
        return self.discover(name, gpus=4, links="switch", **fake)

    def test_18_hosts_of_4_gpus_fuse(self):
        report = self.report(*(self.tray(f"{i}.xml", cluster=0xAB, clique=7) for i in range(18)), "--svg", "rack.svg")
        self.assertEqual(shapes(report), [(72, 18, "nvlink", True)])
        self.assertEqual(len({entry["bus_id"] for entry in report["gpus"]}), 4)
        self.assertEqual(len({(entry["host"], entry["bus_id"]) for entry in report["gpus"]}), 72)
        self.assertEqual(report["gpus"][0]["clique"], "abababab-abab-abab-abab-abababababab.7")
        self.assertEqual(column(report["gpus"][0]["paths"], "links"), [0] + [18] * 71)
        self.assertEqual(len(ElementTree.parse(self.folder / "rack.svg").findall("{*}circle")), 72)

    def test_two_cliques_stay_apart(self):
        a, b = self.tray("a.xml", cluster=1, clique=1), self.tray("b.xml", cluster=1, clique=2)
        other_cluster, no_cluster = self.tray("c.xml", cluster=2, clique=1), self.tray("d.xml", cluster=0, clique=1)
        report = self.report(a, b, a, b, other_cluster, no_cluster, no_cluster)
        self.assertEqual(column(report["gpus"], "domain")[::4], [0, 1, 0, 1, 2, 3, 4])
        self.assertEqual(shapes(report), [(8, 2, "nvlink", True)] * 2 + [(4, 1, "nvlink", True)] * 3)
        self.assertEqual(column(report["gpus"][0]["paths"], "link")[:12:4], ["self", "network", "nvlink"])

    def test_a_gpu_that_has_not_joined_its_fabric_stays_out(self):
        files = [self.tray("a.xml", cluster=1, clique=1), self.tray("b.xml", cluster=1, clique=1, joining=2)]
        self.assertIn("GPU 2 has not joined", self.warning)
        self.assertEqual(column(self.report(*files)["domains"], "gpus"), [[0, 1, 2, 3, 4, 5, 7], [6]])

    def test_the_command_runs_without_nvml_and_keeps_the_log_out_of_its_json(self):
        log = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "GRAPH"}
        result = self.tutti("topo", "--json", LD_LIBRARY_PATH=self.folder / "broken", **log)
        self.assertEqual(len(json.loads(result.stdout)["hosts"]), 1)
        self.assertIn("No NVML", result.stderr)

    def test_the_command_follows_both_settings(self):
        self.write("start.xml", system(cpu(77, pci(16, kind="0x030200"))))
        settings = {"NCCL_TOPO_FILE": "start.xml", "NCCL_TOPO_DUMP_FILE": "dump.xml"}
        report = self.report(LD_LIBRARY_PATH=NVML, FAKE_GPUS=1, **settings)
        self.assertEqual([entry["numa"] for entry in report["gpus"] if entry["bus_id"] == bus(16)], [77])
        self.assertEqual(self.report("dump.xml")["gpus"], report["gpus"])
        self.write("start.xml", system(cpu(0, more='host_hash="1"'), cpu(0, more='host_hash="2"')))
        self.assertIn("start.xml:4: a second host_hash", self.tutti("topo", status=1, **settings).stderr)
