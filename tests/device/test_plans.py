"""MSCCL++ plans with switch channels, run on an emulated switch and checked on numbers by `tutti bench`."""

import json

from harness import EMULATED_SWITCH, CommandTest

RANKS = 3
LOG = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "TUNING", "NCCL_DEBUG_FILE": "/dev/stderr"}
SIZES = ("-b", 48, "-e", "2M", "-f", 200, "-n", 1, "-w", 0)
PEERS = {"channel_type": "memory", "channel_ids": list(range(RANKS - 1))}
BARRIER = [{"name": "nop"}, {"name": "signal", **PEERS}, {"name": "wait", **PEERS}, {"name": "nop"}]


def own(kind, index, size=1):
    return {"type": kind, "index": index, "size": size}


def everyone(index, size=1):
    return {"switch_channel_id": 0, "index": index, "size": size}


def peer(number, index):
    return {"buffer_id": number, "index": index, "size": 1}


def move(name, sources, targets, channel="none"):
    return {"name": name, "channel_type": channel, "src_buff": sources, "dst_buff": targets}


def plan(collective, in_place, chunks, shared, ops_of):
    """One block on each rank. The switch and the peers reach the buffer `shared`."""

    def gpu(rank):
        others = [other for other in range(RANKS) if other != rank]
        group = {"size": RANKS, "ranks": list(range(RANKS))}
        block = {
            "id": 0,
            "ops": ops_of(rank),
            "channels": [PEERS, {"channel_type": "switch", "channel_ids": [0]}],
            "remote_buffer_refs": [{"access_channel_type": "memory", "remote_buffer_ids": PEERS["channel_ids"]}],
        }
        return {
            "id": rank,
            **dict(zip(("input_chunks", "output_chunks", "scratch_chunks"), chunks)),
            "threadblocks": [block],
            "channels": [
                {"channel_type": "memory", "connected_to": others},
                {"channel_type": "switch", "buffer_type": shared, "rank_groups": [group]},
            ],
            "remote_buffers": [{"rank": other, "type": shared, "access_channel_types": ["memory"]} for other in others],
        }

    gpus = [gpu(rank) for rank in range(RANKS)]
    return {"name": "test", "collective": collective, "protocol": "Simple", "inplace": in_place, "gpus": gpus}


def in_place(rank):
    return [*BARRIER, move("glres", [everyone(2 * rank, 2)], [everyone(2 * rank, 2)], "switch"), *BARRIER]


def through_scratch(rank):
    return [
        move("copy", [own("i", 0, RANKS)], [own("s", 0, RANKS)]),
        *BARRIER,
        move("glres", [everyone(rank)], [everyone(RANKS + rank)], "switch"),
        *BARRIER,
        move("copy", [own("s", RANKS, RANKS)], [own("o", 0, RANKS)]),
    ]


def partly_outside_the_switch(rank):
    """A rank adds one peer's chunk to its own and then the other's, and only the result goes through the switch."""
    sums = [move("rre", [own("i", rank), peer(number, rank)], [own("i", rank)], "memory") for number in range(2)]
    return [*BARRIER, *sums, {"name": "nop"}, move("gstore", [own("i", rank)], [everyone(rank)], "switch"), *BARRIER]


def gather(rank):
    return [*BARRIER, move("gstore", [own("i", 0)], [everyone(rank)], "switch"), *BARRIER]


def broadcast(rank):
    """Only the root has an input."""
    stores = [move("gstore", [own("i", 0, 2)], [everyone(0, 2)], "switch")] if rank == 0 else []
    return [*BARRIER, *stores, *BARRIER]


def reduce_scatter(rank):
    return [*BARRIER, move("glres", [everyone(2 * rank, 2)], [own("o", 0, 2)], "switch"), *BARRIER]


def half_by_plain_sums(rank):
    """The first sum has plain sources, and every rank as its target."""
    chunk = [own("i", rank), peer(0, rank), peer(1, rank)]
    in_switch = move("glres", [everyone(RANKS + rank)], [everyone(RANKS + rank)], "switch")
    return [*BARRIER, move("rres", chunk, chunk, "memory"), in_switch, *BARRIER]


def in_many_steps(rank):
    steps = [move("glres", [everyone(100 * rank + i)], [everyone(100 * rank + i)], "switch") for i in range(100)]
    return [*BARRIER, *steps, *BARRIER]


class PlansTest(CommandTest):
    def bench(self, collective, form, *flags, status=0, **variables):
        path = self.folder / "nvls.json"
        path.write_text(json.dumps(form))
        return self.tutti("bench", collective, "-k", path, "--json", *SIZES, *flags, status=status, **variables)

    def assert_runs(self, collective, form, *flags):
        done = self.bench(collective, form, *flags, **EMULATED_SWITCH, **LOG)
        rows = json.loads(done.stdout)["results"]
        self.assertGreaterEqual(len(rows), 3)
        for row in rows:
            self.assertEqual((row["out_of_place"]["wrong"], row["in_place"]["wrong"]), (0, 0))
        return done.stderr

    def test_their_own_steps_run_through_the_switch(self):
        for collective, form, flags in (
            ("all_reduce", plan("allreduce", True, (6, 6, 0), "i", in_place), ()),
            ("all_reduce", plan("allreduce", False, (3, 3, 6), "s", through_scratch), ("-d", "bfloat16")),
            ("all_reduce", plan("allreduce", True, (3, 3, 0), "i", partly_outside_the_switch), ()),
            ("all_reduce", plan("allreduce", True, (300, 300, 0), "i", in_many_steps), ()),
            ("all_reduce", plan("allreduce", True, (6, 6, 0), "i", half_by_plain_sums), ("-d", "float16")),
            ("all_gather", plan("allgather", False, (1, 3, 0), "o", gather), ()),
            ("broadcast", plan("broadcast", False, (2, 2, 0), "o", broadcast), ()),
            ("reduce_scatter", plan("reducescatter", False, (6, 2, 0), "i", reduce_scatter), ("-d", "int64")),
        ):
            with self.subTest(form["gpus"][0]["threadblocks"][0]["ops"]):
                self.assertRegex(self.assert_runs(collective, form, *flags), "Algo NVLS .* by the plan nvls.json")

    def test_what_the_switch_cannot_do_runs_without_it(self):
        log = self.assert_runs("all_reduce", plan("allreduce", True, (6, 6, 0), "i", in_place), "-o", "max")
        self.assertIn(" by nvls.json-", log)
        log = self.assert_runs("all_reduce", plan("allreduce", True, (300, 300, 400), "i", in_many_steps))
        self.assertIn("too large for the switch's kernel", log)

    def test_without_multicast_they_are_declined(self):
        form = plan("allreduce", True, (6, 6, 0), "i", in_place)
        self.assertIn("only with NCCL_NVLS_ENABLE=1", self.bench("all_reduce", form, status=1).stderr)
        self.assertIn("which these ranks lack", self.bench("all_reduce", form, status=1, NCCL_NVLS_ENABLE=1).stderr)
