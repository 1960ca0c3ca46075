"""What decides the algorithm: `tutti explain`, the settings, tuner plugins and `tutti tune`."""

import json
import re
import unittest

import writers
from harness import BUILD, EMULATED_SWITCH, TUTTI, CommandTest

PLUGINS = BUILD / "tests/plan"
STAND_IN = BUILD / "lib/standin"
LOG = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "TUNING"}
IN_ORDER = "^rail-(doubling|tree|halving)"
QUICK = ("-n", 1, "-w", 0)


class ChoiceTest(CommandTest):
    def explain(self, *arguments, **variables):
        return json.loads(self.tutti("explain", "--json", *arguments, **variables).stdout)

    def winner(self, size="1M", collective="all_reduce", *flags, **variables):
        return self.explain(collective, "-b", size, *(flags or ("--ranks", 2)), **variables)["winner"]

    def logged(self, *arguments, **variables):
        """The algorithm of each size, as the log has it. The other sizes there are those of bench's own talk."""
        out = self.tutti("bench", "--ranks", 2, *QUICK, *arguments, **LOG, **variables).stdout
        name = "AllGather" if arguments[0] == "all_gather" else "AllReduce"
        lines = re.findall(rf"NCCL INFO {name}: (\d+) Bytes -> Algo \w+ proto (?:LL|SIMPLE) .*? by ([^\s,]+)", out)
        sizes = {int(size) * (2 if name == "AllGather" else 1): algorithm for size, algorithm in lines}
        return {size: algorithm for size, algorithm in sizes.items() if size % 256 == 0 and size}, out

    def test_every_candidate_has_a_time_or_a_reason(self):
        report = self.explain("all_reduce", "--bytes", "1M", "--ranks", 8)
        candidates = {each["algorithm"]: each for each in report["candidates"]}
        for each in candidates.values():
            self.assertTrue(each["time_us"] or each["ruled_out"])
        self.assertIn("no form", candidates["pairwise-staged"]["ruled_out"])
        self.assertGreater(candidates["ring-staged"]["time_us"], 0)
        mesh = [each for name, each in candidates.items() if name.startswith("mesh") and not each["ruled_out"]]
        self.assertEqual(report["winner"], min(mesh, key=lambda each: each["time_us"])["algorithm"])
        self.assertIn(f"* {report['winner']}", self.tutti("explain", "AllReduce", "-b", "1M", "-n", 8).stdout)

    def test_the_ranges_are_what_a_communicator_runs(self):
        ranges = self.explain("--ranks", 2)["ranges"]
        self.assertEqual([each["min_bytes"] for each in ranges], [1] + [each["max_bytes"] + 1 for each in ranges[:-1]])
        chosen, _ = self.logged("-b", 256, "-e", "4M", "-f", 4)
        self.assertGreater(len(set(chosen.values())), 1)
        for size, algorithm in chosen.items():
            self.assertEqual([each for each in ranges if each["min_bytes"] <= size][-1]["algorithm"], algorithm)

    def test_explain_agrees_with_a_job_on_the_switch_and_on_ranks_that_share_no_memory(self):
        switch = EMULATED_SWITCH
        for variables, size, winner in (
            (switch, "1M", "nvls"),
            (switch, "256", "mesh"),
            ({**switch, "NCCL_ALGO": "NVLS"}, "256", "nvls"),
            ({"NCCL_NVLS_ENABLE": 1}, "1M", "mesh"),
            ({"NCCL_SHM_DISABLE": 1}, "1K", "rail"),
        ):
            with self.subTest(variables):
                report = self.explain("-n", 2, "-b", size, **variables)
                job = self.tutti("bench", "--ranks", 2, *QUICK, "-b", size, "-e", size, "--json", **variables)
                self.assertEqual(report["winner"], json.loads(job.stdout)["results"][0]["algorithm"])
                self.assertRegex(report["winner"], f"^{winner}")
                self.assertIn(f"{next(iter(variables))}=1 (environment)", report["settings"])

    def test_explain_says_which_files_are_for_other_rank_counts(self):
        (self.folder / "a.xml").write_text(writers.ring_all_reduce(3))
        self.assertIn("a.xml is for 3 ranks, not 2", self.tutti("explain", "-n", 2, MSCCL_XML_FILES="a.xml").stderr)

    def test_settings_narrow_the_choice(self):
        cases = [
            ({"NCCL_ALGO": "Ring"}, "all_reduce", "ring"),
            ({"NCCL_ALGO": "TREE", "NCCL_PROTO": "Simple"}, "all_reduce", "tree-staged"),
            ({"NCCL_ALGO": "Ring", "NCCL_PROTO": "LL"}, "broadcast", "ring-packets"),
            ({"NCCL_ALGO": "PAT"}, "all_gather", "bruck"),
            ({"NCCL_ALGO": "^Ring"}, "all_reduce", "mesh"),
            ({"NCCL_ALGO": "MSCCL,CollNet,CollnetChain,NVLSTree,Tree;AllToAllPivot:Ring"}, "all_reduce", "tree"),
            ({"NCCL_ALGO": "^mesh,ring,rail-ring,rail-tree"}, "all_reduce", "tree"),
            ({"NCCL_ALGO": "ring;allgather:bruck"}, "all_gather", "bruck"),
            ({"NCCL_ALGO": "allreduce:tree"}, "all_reduce", "mesh"),
            ({"NCCL_ALGO": "NVLS", "NCCL_PROTO": "Simple"}, "all_reduce", "mesh-...shot-staged"),
            ({"RCCL_MSCCLPP_THRESHOLD": 16384}, "all_reduce", "mesh"),
            ({"RCCL_MSCCLPP_THRESHOLD": 16383}, "all_reduce", "(?!mesh)"),
            ({"RCCL_MSCCLPP_ENABLE": 0}, "all_to_all", "pairwise"),
            ({"RCCL_ENABLE_MSCCLPP": 0}, "reduce", "ring"),
        ]
        for variables, collective, winner in cases:
            with self.subTest(variables):
                self.assertRegex(self.winner("16K", collective, **variables), f"^{winner}")

    def test_settings_are_cited_with_their_place(self):
        conf = self.folder / "nccl.conf"
        conf.write_text("# mine\nNCCL_ALGO=Ring\n")
        report = self.explain("-b", "1M", NCCL_CONF_FILE=conf, NCCL_MIN_NCHANNELS=3)
        self.assertEqual(report["settings"], [f"NCCL_ALGO=Ring ({conf}:2)", "NCCL_MIN_NCHANNELS=3 (environment)"])
        self.assertIn("NCCL_ALGO", report["candidates"][3]["ruled_out"])
        self.assertEqual({each["blocks"] for each in report["candidates"]} - {None}, {3})

    def test_the_log_says_when_a_forced_choice_cannot_serve(self):
        chosen, out = self.logged("all_gather", "-b", "1K", "-e", "1K", NCCL_ALGO="Tree")
        self.assertRegex(chosen[1024], "^mesh")
        self.assertIn("the forced choice cannot serve it", out)

    def test_ranges_agree_with_single_sizes(self):
        for collective, hosts in ("all_reduce", 1), ("all_reduce", 16), ("all_gather", 3), ("send", 1):
            ranges = self.explain(collective, "--hosts", hosts)["ranges"]
            self.assertGreater(len(ranges), 1)
            for each in ranges[-4:]:
                low, high = each["min_bytes"], each["max_bytes"] or 1 << 36
                for size in low, (3 * low + high) // 4, high:
                    self.assertEqual(self.winner(size, collective, "--hosts", hosts), each["algorithm"])

    def test_clusters_that_are_not_there(self):
        self.assertRegex(self.winner("1K", "all_reduce", "--ranks", 16384), "rail-doubling")
        self.assertRegex(self.winner("4G", "all_reduce", "--ranks", 16384), "rail-halving")
        self.assertEqual(self.explain("--hosts", 3, "--ranks", 20, "-b", 8)["domains"], 3)
        self.assertRegex(self.winner("8K", "all_reduce", "--hosts", 16, NCCL_ALGO="Tree"), "^rail-doubling")
        self.assertRegex(self.winner("8K", "all_reduce", "--hosts", 16, NCCL_ALGO="Ring"), "^ring")

    def test_with_no_setting_traffic_keeps_to_its_rails_and_sums_to_their_order(self):
        plugin = {"NCCL_TUNER_PLUGIN": PLUGINS / "libnccl-tuner-v6.so"}
        for collective in "all_gather", "broadcast", "gather", "scatter", "all_to_all":
            for each in self.explain(collective, "--hosts", 4, **plugin)["ranges"]:
                self.assertRegex(each["algorithm"], "^rail-")
        self.assertRegex(self.winner("1M", "all_to_all", "--hosts", 2, NCCL_CROSS_NIC=1), "^pairwise")
        for collective in "all_reduce", "reduce", "reduce_scatter":
            for variables in {}, {"NCCL_PROTO": "LL"}, {"NCCL_CROSS_NIC": 1}, plugin:
                for each in self.explain(collective, "--hosts", 4, **variables)["ranges"]:
                    self.assertRegex(each["algorithm"], IN_ORDER)

    def test_the_model_has_large_calls_near_the_adapters_limit(self):
        for hosts in 16, 128:
            for collective, crossing, share in ("all_reduce", 2 / 8, 0.85), ("all_to_all", 1, 0.8):
                report = self.explain(collective, "-b", "4G", "--hosts", hosts)
                (time,) = (each["time_us"] for each in report["candidates"] if each["algorithm"] == report["winner"])
                least = (4 << 30) * crossing * (hosts - 1) / hosts / 48e3
                self.assertTrue(least <= time <= least / share, (collective, hosts, least, time))

    def test_every_collective_has_an_algorithm_at_the_rank_limit(self):
        others = "all_gather", "broadcast", "gather", "scatter", "all_to_all"
        for hosts in 456, 4097, 32768:
            cluster = "--ranks", 32768, "--hosts", hosts
            for collective in "all_reduce", "reduce_scatter", "reduce", *(others if hosts == 4097 else ()):
                with self.subTest(collective, hosts=hosts):
                    winner = self.winner("64G", collective, *cluster)
                    self.assertRegex(winner, "staged" if collective in others else IN_ORDER)

    def test_nothing_overrides_reproducible_sums(self):
        (self.folder / "a.xml").write_text(writers.ring_all_reduce(4))
        rivals = [
            {"NCCL_PROTO": "LL"},
            {"NCCL_ALGO": "Ring"},
            {"NCCL_ALGO": "^mesh,rail-tree,rail-doubling,rail-halving"},
            {"RCCL_MSCCLPP_ENABLE": 0},
            {"RCCL_MSCCLPP_THRESHOLD": 8},
            {"NCCL_ALGO": "MSCCL", "MSCCL_XML_FILES": "a.xml", "RCCL_MSCCL_FORCE_ENABLE": 1},
            {"NCCL_ALGO": "NVLS", **EMULATED_SWITCH},
            {"NCCL_ALGO": "Ring,Tree", "NCCL_TUNER_PLUGIN": PLUGINS / "libnccl-tuner-v6.so"},
        ]
        for rival in rivals:
            by_word = f"{rival.get('NCCL_ALGO', '')};allreduce:tree"
            for hosts, winner in (1, "^mesh"), (2, IN_ORDER):
                for collective, asks in (
                    ("all_reduce", {"TUTTI_REPRODUCIBLE": 1}),
                    ("reduce_scatter", {"NCCL_ALGO": by_word}),
                ):
                    with self.subTest(rival, hosts=hosts, collective=collective):
                        for each in self.explain(collective, "-n", 4, "--hosts", hosts, **{**rival, **asks})["ranges"]:
                            self.assertRegex(each["algorithm"], winner)

    def test_between_two_sockets_sums_follow_a_tree(self):
        link = 'link_speed="16 GT/s" link_width="16"'
        gpus = [
            f'<pci busid="0000:1{i}:00.0" class="0x030200" {link}><gpu dev="{i}" sm="80" rank="{i}"/></pci>'
            for i in range(8)
        ]
        sockets = [f'<cpu numaid="{i}">{"".join(gpus[4 * i : 4 * i + 4])}</cpu>' for i in range(2)]
        (self.folder / "host.xml").write_text(f'<system version="1">{"".join(sockets)}</system>')
        ranges = self.explain("--topo", "host.xml")["ranges"]
        self.assertEqual([ranges[i]["algorithm"] for i in (0, -1)], ["rail-doubling-packets", "rail-tree-staged"])
        self.assertIn("too many", self.tutti("explain", "--topo", "host.xml", "--hosts", 2, "-n", 17, status=1).stderr)

    def test_loaded_plans_serve_their_ranges(self):
        folder = self.folder / "plans"
        folder.mkdir()
        (folder / "a.xml").write_text(writers.ring_all_reduce(2, low=1024, high=4096, protocol="LL"))
        (folder / "b.xml").write_text(writers.ring_all_reduce(2, low=4096, high=16384))
        (folder / "other.xml").write_text(writers.ring_all_reduce(3))
        (folder / "README").write_text("These are plans.")
        chosen, _ = self.logged("-b", 256, "-e", "64K", "-f", 4, MSCCL_ALGO_DIR=folder)
        self.assertEqual([chosen[size] for size in (1024, 4096, 16384)], ["a.xml-packets"] * 2 + ["b.xml-staged"])
        self.assertRegex(chosen[256] + chosen[65536], "^mesh.*mesh")
        cases = [
            ({"MSCCL_XML_FILES": f"{folder}/other.xml:{folder}/b.xml"}, "b.xml"),
            ({"RCCL_MSCCL_ENABLE": 0}, "mesh"),
            ({"TUTTI_REPRODUCIBLE": 1}, "mesh"),
            ({"NCCL_ALGO": "tree"}, "tree"),
            ({"NCCL_ALGO": "MSCCL,RING,TREE"}, "a.xml"),
            ({"NCCL_ALGO": "^MSCCL"}, "mesh"),
            ({"NCCL_ALGO": "tree", "RCCL_MSCCL_FORCE_ENABLE": 1}, "a.xml"),
            ({"NCCL_PROTO": "Simple"}, "a.xml-staged"),
        ]
        for variables, winner in cases:
            with self.subTest(variables):
                self.assertRegex(self.winner("4K", MSCCL_ALGO_DIR=folder, **variables), f"^{winner}")
        (folder / "c.xml").write_text("<algo")
        self.assertIn("c.xml:1: bad XML", self.tutti("bench", "--ranks", 2, status=1, MSCCL_ALGO_DIR=folder).stderr)

    def test_ranks_that_differ_fail_at_init(self):
        (self.folder / "ring.xml").write_text(writers.ring_all_reduce(2))
        self.use_plain_drop_in()
        settings = "NCCL_ALGO=Ring", "NCCL_PROTO=LL", "TUTTI_REPRODUCIBLE=1", "RCCL_MSCCLPP_THRESHOLD=8"
        named = [(setting, f"differ in {setting.partition('=')[0]}\n") for setting in settings]
        for setting, cause in ("MSCCL_XML_FILES=ring.xml", "different plans"), *named:
            script = f'[ "$RANK" = 1 ] && export {setting}; LD_PRELOAD= exec "$0" bench'
            self.assertRegex(self.tutti("run", "-n", 2, "sh", "-c", script, TUTTI, status=1).stderr, f"rank 1.*{cause}")

    def test_tuner_plugins(self):
        for version in range(2, 7):
            variables = {"NCCL_TUNER_PLUGIN": f"v{version}", "LD_LIBRARY_PATH": PLUGINS}
            ranges = self.explain("--ranks", 2, **variables)["ranges"]
            self.assertEqual(
                [(each["algorithm"], each["max_bytes"]) for each in ranges[:2]],
                [("tree-packets", 4096), ("ring-staged", 65536)],
            )
            self.assertRegex(ranges[2]["algorithm"], "^mesh")
        plugin = PLUGINS / "libnccl-tuner-v6.so"
        report = self.explain("--hosts", 1, "-b", "64K", NCCL_TUNER_PLUGIN=plugin)
        self.assertEqual([each["blocks"] for each in report["candidates"] if each["algorithm"] == "ring-staged"], [2])
        chosen, out = self.logged("-b", "1K", "-e", "16K", "-f", 16, NCCL_TUNER_PLUGIN=plugin)
        self.assertEqual(chosen, {1024: "tree-packets", 16384: "ring-staged"})
        self.assertRegex(out, r"(?s)tuner: 2 ranks on 1 nodes.*tuner: finalized")
        self.assertIn("ignores NCCL_TUNER_PLUGIN", self.tutti("explain", NCCL_TUNER_PLUGIN="missing").stderr)

    def on_two_ranks(self, prelude, *flags, status=0, **variables):
        script = f'{prelude}; LD_PRELOAD= exec "$0" bench -n 1 -w 0 "$@"'
        return self.tutti("run", "-n", 2, "sh", "-c", script, TUTTI, *flags, status=status, **variables)

    def test_a_plugin_that_one_rank_lacks_is_ignored_by_all(self):
        self.use_plain_drop_in()
        prelude = f'[ "$RANK" = 0 ] && export LD_LIBRARY_PATH="{PLUGINS}"'
        result = self.on_two_ranks(prelude, "-b", "1K", "-e", "1K", NCCL_TUNER_PLUGIN="v6")
        self.assertIn("ignores NCCL_TUNER_PLUGIN, as rank 1 cannot use it", result.stderr)

    def test_a_table_that_one_rank_cannot_read_is_ignored_by_all_but_another_is_an_error(self):
        row = {"collective": "all_reduce", "max_bytes": 2048, "algorithm": "mesh-twoshot-staged"}
        table = {"tutti_tuning": 1, "ranks": 2, "hardware": self.explain("-n", 2)["hardware"], "choices": [row]}
        (self.folder / "0.json").write_text(json.dumps(table))
        self.use_plain_drop_in()
        job = 'export TUTTI_TUNING_FILE="$RANK.json"', "-b", "1K", "-e", "1K"
        self.assertIn("ignores TUTTI_TUNING_FILE, as rank 1 cannot use it", self.on_two_ranks(*job).stderr)
        (self.folder / "1.json").write_text(json.dumps({**table, "choices": [{**row, "min_bytes": 8}]}))
        self.assertIn("rank 1 and rank 0 have different tables", self.on_two_ranks(*job, status=1).stderr)

    @unittest.skipUnless(STAND_IN.is_dir(), "only a GPU's blocks vary, and this build has no stand-in for one")
    def test_a_plugin_that_gives_the_ranks_different_blocks_fails_the_call(self):
        self.use_plain_drop_in()
        prelude = f'export TUTTI_DEVICE=cuda LD_LIBRARY_PATH="{STAND_IN}:{PLUGINS}" TUNER_CHANNELS=$((RANK + 1))'
        for algorithm in ("mesh-twoshot-staged", "ring-staged"):
            variables = {"NCCL_TUNER_PLUGIN": "v6", "NCCL_ALGO": algorithm, "TUTTI_TIMEOUT": 30}
            result = self.on_two_ranks(prelude, "-b", "256K", "-e", "256K", status=1, **variables)
            self.assertIn(f"as {algorithm}, on different numbers of blocks: NCCL_TUNER_PLUGIN", result.stderr)

    def test_tune_writes_a_table_that_the_library_follows(self):
        result = self.tutti("tune", "reduce_scatter", "--ranks", 2, "-e", "4K", "-o", "table.json", NCCL_ALGO="Ring")
        self.assertIn("timing mesh-oneshot-staged", result.stderr)
        self.assertNotIn("ring", result.stderr)
        self.assertIn("timing ring-staged", self.tutti("tune", "reduce", "-n", 2, "-e", "1K", "--any-order").stderr)
        path = self.folder / "table.json"
        table = json.loads(path.read_text())
        report = self.explain("reduce_scatter", "-b", "1K", "--ranks", 2, TUTTI_TUNING_FILE=path)
        self.assertEqual(report["winner"], table["choices"][0]["algorithm"])
        self.assertIn("tuning table", report["reason"])
        for size in "256", "16K":
            report = self.explain("reduce_scatter", "-b", size, "--ranks", 2, TUTTI_TUNING_FILE=path)
            self.assertNotIn("tuning table", report["reason"])

        rows = [
            ("all_gather", 2048, "bruck-staged"),
            ("all_gather", 8192, "ring-packets"),
            ("reduce", 8192, "ring-staged"),
        ]
        table["choices"] = [dict(zip(("collective", "max_bytes", "algorithm"), row)) for row in rows]
        path.write_text(json.dumps(table))
        chosen, _ = self.logged("all_gather", "-b", "1K", "-e", "16K", "-f", 4, TUTTI_TUNING_FILE=path)
        self.assertEqual([chosen[1024], chosen[4096], chosen[16384][:4]], ["bruck-staged", "ring-packets", "mesh"])
        self.assertEqual(self.winner("1K", "reduce", TUTTI_TUNING_FILE=path), "ring-staged")
        self.assertRegex(self.winner("1K", "reduce", TUTTI_TUNING_FILE=path, TUTTI_REPRODUCIBLE=1), "^mesh")

        misspelt = [{"collective": "all_gather", "max_bytes": 2048, "algorithm": "brook-staged"}]
        for change, warning in (
            ({"hardware": "an abacus"}, "other hardware"),
            ({"tutti_tuning": 2}, "version 2"),
            ({"choices": misspelt}, "Choice 1 of the tuning table"),
        ):
            path.write_text(json.dumps({**table, **change}))
            result = self.tutti("explain", "all_gather", "-b", "1K", "--ranks", 2, TUTTI_TUNING_FILE=path)
            self.assertIn(warning, result.stderr)
            self.assertIn("* mesh", result.stdout)

    @unittest.skipUnless((STAND_IN / "libcuda.so.1").exists(), "this build has no CUDA")
    def test_bench_follows_a_gpus_table_without_a_warning(self):
        gpu = {"LD_LIBRARY_PATH": STAND_IN, "TUTTI_DEVICE": "cuda"}
        hardware = self.explain("-b", "1K", "--ranks", 2, **gpu)["hardware"]
        row = {"collective": "all_reduce", "max_bytes": 2048, "algorithm": "mesh-twoshot-staged"}
        table = {"tutti_tuning": 1, "ranks": 2, "hardware": hardware, "choices": [row]}
        (self.folder / "table.json").write_text(json.dumps(table))
        for ranks in ("--ranks", 2), ("-t", 2):
            result = self.tutti("bench", *ranks, "-b", "1K", "-e", "1K", *QUICK, TUTTI_TUNING_FILE="table.json", **gpu)
            self.assertIn("mesh-twoshot-staged", result.stdout)
            self.assertNotIn("tuning table", result.stdout + result.stderr)


if __name__ == "__main__":
    unittest.main()
