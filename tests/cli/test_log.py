"""The INFO lines that validators and parsers look for in NCCL's log. The patterns match whole lines."""

import re

from harness import BUILD, ON_STAND_IN, CommandTest, needs_stand_in

PAIR = r"(\d+)\[(\d+)\] -> (\d+)\[(\d+)\]"
LAYOUT = r"comm 0x[0-9a-f]+ rank (\d+) nRanks (\d+) nNodes (\d+) localRanks (\d+) localRank (\d+) MNNVL ([01])"
NET = rf"Channel \d\d/\d : {PAIR} \[(send|receive)\] via NET/(\w+)/(\d+)(/GDRDMA)?"
SHM = rf"Channel \d\d : {PAIR} via SHM/direct/direct"
P2P = rf"Channel \d\d/\d : {PAIR} via P2P/(\w+)"
CHANNELS = (
    r"(\d+) coll channels, 0 collnet channels, (\d+) nvls channels, (\d+) p2p channels, \d+ p2p channels per peer"
)
NVLS = r"NVLS multicast support is (not )?available on dev (\d+) \(NVLS_NCHANNELS (\d+)\).*"
TUNING = r"(\w+): (\d+) Bytes -> Algo (\w+) proto (LL|SIMPLE) channel\{Lo\.\.Hi\}=\{0\.\.\d+\} time [\d.]+ by ([\w-]+)"


class Log(CommandTest):
    def job(self, flags, **variables):
        words = ("bench", "--json", "-b", "1K", "-e", "1K", "-n", 1, "-w", 0, "-c", 0, *flags.split())
        self.log = self.tutti(*words, NCCL_DEBUG="INFO", **variables).stderr

    def lines(self, pattern):
        return sorted(re.findall(rf"^[^ :]+:\d+:\d+ \[\d+\] NCCL INFO {pattern}$", self.log, re.MULTILINE))

    def test_each_rank_names_the_network_between_hosts(self):
        self.job("--ranks 3 --hosts 2", NCCL_IB_HCA="absent")
        self.assertEqual(self.lines(r"Using network (\w+)"), ["Socket"] * 3)
        self.assertEqual(self.lines(r"Bootstrap: Using (.*)"), ["lo:127.0.0.1<0>"] * 3)
        self.assertEqual(self.lines(r"NET/Socket : Using (.*)"), ["[0]lo:127.0.0.1<0>"] * 3)
        self.assertEqual(self.lines(r"NET/IB : (.*)"), ["No device found."] * 3)
        self.assertEqual(
            [(a, b, way, *rest) for a, _, b, _, way, *rest in self.lines(NET)],
            [(a, b, way, "Socket", "0", "") for a, b in ("02", "12", "20") for way in ("receive", "send")],
        )
        layouts = ["".join(line) for line in self.lines(LAYOUT) if line[2] == "2"]
        self.assertEqual(layouts, ["032200", "132210", "232100"])
        # Only the benchmark's own communicator, in shared memory, has connected all its pairs.
        self.assertEqual(len(self.lines("Connected all rings")), 3)

    def test_one_host_claims_no_network(self):
        self.job("-g 3", NCCL_MIN_CTAS=2, NCCL_MAX_CTAS=2)
        self.assertNotRegex(self.log, "Using network|Bootstrap: Using|NET/|NVLS|P2P/")
        self.assertEqual([a + b for a, _, b, _ in self.lines(SHM)], ["01", "02", "10", "12", "20", "21"])
        self.assertEqual(self.lines(r"Connected all (\w+)"), ["rings"] * 3 + ["trees"] * 3)
        self.assertEqual(self.lines(CHANNELS)[-3:], [("2", "0", "2")] * 3)

    def test_a_node_is_a_domain(self):
        self.job("-g 2", NCCL_SHM_DISABLE=1, NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE=1)
        self.assertEqual(["".join(line) for line in self.lines(LAYOUT) if line[1] == "2"], ["022100", "122100"])
        self.assertEqual(self.lines(r"Using network (\w+)"), ["Socket"] * 2)
        self.assertNotRegex(self.log, "NET/IB|Connected all|via SHM")

    def test_a_plugin_goes_by_its_name_and_its_devices(self):
        self.job("--ranks 2 -g 2 --hosts 2", NCCL_NET_PLUGIN=BUILD / "lib/net-plugins/libnccl-net-v12.so")
        self.assertEqual(self.lines(r"Using network (\w+)"), ["Awkward"] * 4)
        sends = [(a, b, name, device) for a, _, b, _, way, name, device, _ in self.lines(NET) if way == "send"]
        self.assertEqual(sends, [(a, b, "Awkward", device) for a, b, device in ("020", "132", "200", "312")])
        self.assertNotRegex(self.log, "NET/Socket|NET/IB")

    def test_subsystems(self):
        for subsystem, starts in (
            ("NET", {"NET/Socket", "Channel 00/0"}),
            ("SHM", {"Channel 00"}),
            ("P2P", set()),
            ("DESTROY", {"comm"}),
        ):
            with self.subTest(subsystem):
                self.job("--ranks 2 --hosts 2", NCCL_DEBUG_SUBSYS=subsystem, NCCL_NET="Socket")
                self.assertEqual(set(self.lines(r"(NET/\w+|Channel \S+|comm|Using|Connected|nccl\w+) .*")), starts)

    def test_a_choice_is_one_word_for_the_bytes_of_the_count(self):
        for flags, line in (
            ("all_gather -g 4 -k ring-staged", ("AllGather", "256", "RING", "SIMPLE", "ring-staged")),
            ("-g 2 -k mesh-oneshot-packets", ("AllReduce", "1024", "MESH", "LL", "mesh-oneshot-packets")),
            (
                "--hosts 2 -g 2 -k rail-tree-staged",
                ("AllReduce", "1024", "RAIL_TREE", "SIMPLE", "rail-tree-staged"),
            ),
        ):
            self.job(flags, NCCL_DEBUG_SUBSYS="TUNING")
            self.assertIn(line, self.lines(TUNING))

    @needs_stand_in
    def test_gpus(self):
        self.job("-g 2", NCCL_TESTS_DEVICE=3, NCCL_NVLS_ENABLE=1, **ON_STAND_IN)
        self.assertEqual(self.lines(P2P), [("0", "3", "1", "4", "CUMEM"), ("1", "4", "0", "3", "CUMEM")])
        self.assertEqual([line for line in self.lines(NVLS) if line[1] != "0"], [("not ", gpu, "0") for gpu in "34"])
        self.job("-g 2", NCCL_P2P_DISABLE=1, **ON_STAND_IN)
        self.assertEqual((self.lines(P2P), self.lines(SHM)), ([], [("0", "0", "1", "1"), ("1", "1", "0", "0")]))
