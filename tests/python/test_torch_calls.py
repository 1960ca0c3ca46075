"""The calls of torch.distributed on the back end "tutti", with tensors on the device that TUTTI_DEVICE names."""

from torch_ranks import DEVICE, ON_GPU, RELEASE, on_ranks  # isort: skip

import mmap
import os
import sys
import threading
import time
import unittest
import weakref
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import tutti
import tutti.torch
from harness import Case, main
from torch.distributed import ReduceOp

LARGE = 3 << 20  # elements: more than a peer has room for
cpu_only = unittest.skipIf(ON_GPU, "it is about the CPU")
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def values(of, *shape, dtype=torch.float32):
    shape = shape or (6,)
    numbers = (torch.arange(torch.Size(shape).numel(), device=DEVICE) * (of + 2) + of) % 5
    return (numbers * (1 + 2j) if dtype.is_complex else numbers).to(dtype).view(shape)


def stacked(size, *shape, dtype=torch.float32):
    return torch.stack([values(of, *shape, dtype=dtype) for of in range(size)])


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_dtype=False)


def run(call, *arguments, async_op, **keywords):
    work = call(*arguments, **keywords, async_op=async_op)
    if async_op:
        work.wait()


def await_mappings(nbytes, count):
    """Until this process has mapped that many pieces of shared host memory of that size: its own, and its peers'."""
    while not ON_GPU:
        with open("/proc/self/maps") as maps:
            ranges = [line.split()[0].split("-") for line in maps if "memfd:tutti" in line]
        if sum(0 <= int(end, 16) - int(start, 16) - nbytes < mmap.PAGESIZE for start, end in ranges) == count:
            return
        time.sleep(0.01)


class Collectives(Case):
    @on_ranks(3)
    def test_types_and_operators(self, rank, size):
        arithmetic = {ReduceOp.SUM: torch.add, ReduceOp.PRODUCT: torch.mul}
        arithmetic.update({ReduceOp.MAX: torch.maximum, ReduceOp.MIN: torch.minimum})
        bitwise = {ReduceOp.BAND: torch.bitwise_and, ReduceOp.BOR: torch.bitwise_or, ReduceOp.BXOR: torch.bitwise_xor}
        floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
        for dtype in [torch.bool, torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64, *floats]:
            every = stacked(size, 20, dtype=dtype)
            for op, function in (arithmetic if dtype in floats else {**arithmetic, **bitwise}).items():
                x = every[rank].clone()
                dist.all_reduce(x, op)
                same(x.view(torch.uint8), function(function(every[0], every[1]), every[2]).view(torch.uint8))
        for dtype in (torch.float32, torch.complex64):
            x, out = values(rank, size, 4, dtype=dtype) * size, zeros(4, dtype=dtype)
            reduce_scatter_single(out, x.view(-1), ReduceOp.AVG)
            same(out, stacked(size, size, 4, dtype=dtype).sum(0)[rank])
        for factor in (rank / 2, torch.tensor([rank / 2], device=DEVICE)):
            x = values(rank)
            dist.all_reduce(x, dist._make_nccl_premul_sum(factor))
            same(x, sum(values(of) * of / 2 for of in range(size)))

    @on_ranks(3)
    def test_every_collective_in_every_layout(self, rank, size):
        layouts = (
            lambda x: x.clone(),
            # Ranks need not agree.
            lambda x: x.clone(memory_format=torch.channels_last if rank else torch.contiguous_format),
            lambda x: torch.stack([x, x], -1)[..., 0],
            lambda x: torch.nn.Parameter(x.clone(memory_format=torch.channels_last)),
        )
        for lay in layouts:
            for async_op in (False, True):
                self.check_every_collective(rank, size, lay, async_op)

    def check_every_collective(self, rank, size, lay, async_op):
        every = stacked(size, size, 2, 3, 2)
        own, total, row = every[rank], every.sum(0), zeros(1, 2, 3, 2)
        run(dist.all_reduce, x := lay(own), async_op=async_op)
        same(x, total)
        run(dist.reduce, x := lay(own), 1, async_op=async_op)
        same(x, total if rank == 1 else own)
        run(dist.broadcast, x := lay(own), 2, async_op=async_op)
        same(x, every[2])
        run(all_gather_single, out := lay(own * 0), lay(own[:1]), async_op=async_op)
        same(out, every[:, 0])
        run(reduce_scatter_single, out := lay(row), lay(own), async_op=async_op)
        same(out[0], total[rank])
        run(dist.all_to_all_single, out := lay(own * 0), lay(own), async_op=async_op)
        same(out, every[:, rank])

        def rows(of):
            return [lay(part) for part in of.split(1)]

        run(dist.all_gather, outs := rows(own * 0), lay(own[:1]), async_op=async_op)
        same(torch.cat(outs), every[:, 0])
        run(dist.reduce_scatter, out := lay(row), rows(own), async_op=async_op)
        same(out[0], total[rank])
        run(dist.all_to_all, outs := rows(own * 0), rows(own), async_op=async_op)
        same(torch.cat(outs), every[:, rank])
        run(dist.gather, lay(own[:1]), outs := rows(own * 0) if rank == 1 else None, 1, async_op=async_op)
        if rank == 1:
            same(torch.cat(outs), every[:, 0])
        run(dist.scatter, out := lay(row), rows(own) if rank == 2 else None, 2, async_op=async_op)
        same(out[0], every[2, rank])

    @on_ranks(3)
    def test_uneven_large_and_sparse(self, rank, size):
        ranks = range(size)
        dist.all_gather(outs := [zeros(2 * of) for of in ranks], values(rank, 2 * rank))
        same(outs, [values(of, 2 * of) for of in ranks])
        outs = [values(rank, 100000) for _ in ranks]
        dist.all_gather(outs, outs[0])
        same(torch.stack(outs), stacked(size, 100000))
        dist.reduce_scatter(out := zeros(rank + 1), [values(rank, of + 1) for of in ranks])
        same(out, stacked(size, rank + 1).sum(0))
        out, x = zeros(size * rank, 2, dtype=torch.complex64), values(rank, 3, 2, dtype=torch.complex64)
        dist.all_to_all_single(out, x, [rank] * size, [0, 1, 2])
        same(out, torch.cat([values(of, 3, 2, dtype=torch.complex64).split([0, 1, 2])[rank] for of in ranks]))
        dist.all_reduce(x := values(rank, 5, 2).to_sparse(1))
        same(x.to_dense(), stacked(size, 5, 2).sum(0))

    @on_ranks(3)
    def test_coalesced_functional_and_objects(self, rank, size):
        world, xs = dist.group.WORLD, [values(rank), values(rank, 1000, dtype=torch.int16)]
        with dist._coalescing_manager(device=torch.device(DEVICE), async_ops=True) as manager:
            for x in xs:
                dist.all_reduce(x)
        manager.wait()
        same(xs, [stacked(size).sum(0), stacked(size, 1000).sum(0)])
        same(functional.all_reduce(values(rank), "sum", world) + 0, stacked(size).sum(0))
        same(functional.all_gather_tensor(values(rank), 0, world) + 0, stacked(size).view(-1))
        same(functional.reduce_scatter_tensor(values(rank), "sum", 0, world) + 0, stacked(size).sum(0).view(3, 2)[rank])
        same(functional.all_to_all_single(values(rank, 3), None, None, world) + 0, stacked(size, 3)[:, rank])
        dist.all_reduce(x := functional.broadcast(values(rank), 1, world))
        same(x + 0, values(1) * size)
        dist.all_gather_object(objects := [None] * size, "x" * rank)
        self.assertEqual(objects, ["", "x", "xx"])
        dist.broadcast_object_list(objects := [rank, {"of": rank}], 1)
        self.assertEqual(objects, [1, {"of": 1}])
        dist.scatter_object_list(objects := [None], ["a", "bb", "ccc"], 0)
        dist.gather_object(objects[0], gathered := [None] * size if rank == 0 else None, 0)
        self.assertEqual(gathered, ["a", "bb", "ccc"] if rank == 0 else None)

    @on_ranks(2)
    def test_refusals_leave_the_group_usable(self, rank, size):
        with self.refused("cannot reduce torch.bool with AVG"):
            dist.all_reduce(zeros(2, dtype=torch.bool), ReduceOp.AVG)
        with self.refused("takes only integers"):
            dist.all_reduce(zeros(2), ReduceOp.BXOR, async_op=True)
        with self.refused("the size of out is 5, but it must be 4"):
            all_gather_single(zeros(5), zeros(2))
        with self.refused("the list has 3 tensors"):
            dist.all_gather([zeros(2)] * 3, zeros(2))
        with self.refused(r"the splits \[1, 2\] do not cut"):
            dist.all_to_all_single(zeros(4), zeros(4), [2, 2], [1, 2])
        with self.assertRaisesRegex(tutti.UnsupportedError, "give src"):
            dist.recv(zeros(2))
        dist.all_reduce(x := values(rank))
        same(x, stacked(size).sum(0))

    @on_ranks(2)
    def test_the_pool(self, rank, size):
        early = tutti.torch.empty((2, LARGE + 2048), device=DEVICE)
        dist.destroy_process_group()
        dist.init_process_group("tutti", store=self.store, rank=rank, world_size=size)
        late = tutti.torch.empty(LARGE + 2048, dtype=torch.bfloat16, device=DEVICE)
        comm, sizes = tutti.torch.communicator(dist.group.WORLD.group_name, DEVICE), (early.nbytes, late.nbytes)
        for x in (early, late):
            await_mappings(x.nbytes, size)
            dist.all_reduce(x.copy_(values(rank, *x.shape)))
            same(x, stacked(size, *x.shape).sum(0))
            self.assertTrue(comm.register(x).shared)
        dist.barrier()
        del early, late, x
        for nbytes in sizes:
            await_mappings(nbytes, 0)
        # A rank tells its peers to unmap only while it is there, and in no call.
        self.store.set(f"unmapped {rank}", "")
        self.store.wait([f"unmapped {1 - rank}"])


class Messages(Case):
    @on_ranks(3)
    def test_a_batch_moves_together(self, rank, size):
        outs = [zeros(LARGE) for _ in range(size)]
        batch = [dist.P2POp(dist.isend, values(rank + peer, LARGE), peer) for peer in range(size)]
        batch += [dist.P2POp(dist.irecv, outs[peer], peer) for peer in range(size)]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        same(outs, [values(rank + peer, LARGE) for peer in range(size)])

    @on_ranks(3)
    def test_two_ranks_need_no_third_and_may_leave_at_once(self, rank, size):
        if rank == 2:
            dist.send_object_list(["hello"], 1)
            dist.send(values(2, 3, 4).t(), 1)
        elif rank == 1:
            dist.recv_object_list(objects := [None], 2)
            time.sleep(0.2)
            dist.recv(out := zeros(3, 4).t(), 2)
            self.assertEqual(objects, ["hello"])
            same(out, values(2, 3, 4).t())

    @cpu_only
    @on_ranks(2)
    def test_lone_messages_cross_and_match_by_tag(self, rank, size):
        peer, outs = 1 - rank, [zeros(LARGE) for _ in range(3)]
        works = [dist.isend(values(rank + i, LARGE), peer, tag=tag) for i, tag in enumerate((7, 7, 5))]
        dist.recv(outs[2], peer, tag=5)
        works += [dist.irecv(out, peer, tag=7) for out in outs[:2]]
        dist.barrier()
        for work in works:
            work.wait()
        same(outs, [values(peer + i, LARGE) for i in range(3)])
        work = dist.isend(zeros(3), peer)
        with self.assertRaisesRegex(tutti.MismatchError, f"rank {peer} sent 12 bytes"):
            dist.recv(zeros(2), peer)
        work.wait()


class Works(Case):
    @on_ranks(2)
    def test_a_call_returns_before_the_peer_has_made_it(self, rank, size):
        dist.all_reduce(zeros(1))
        x, outs, expected = values(rank, LARGE), [zeros(6), zeros(6)], stacked(size, LARGE).sum(0)
        first, second = values(rank), stacked(size)
        if rank == 1:
            self.store.wait(["made"])
        work, later = dist.all_reduce(x, async_op=True), dist.all_gather(outs, first, async_op=True)
        future = work.get_future()
        if rank == 0:
            self.assertFalse(work.is_completed())
            with self.assertRaises(tutti.PeerTimeoutError):
                work.wait(timedelta(milliseconds=10))
            self.store.set("made", "")
        same(future.wait()[0], expected)
        while not later.is_completed():
            time.sleep(0.001)
        same(torch.stack(outs), second)

    @on_ranks(2)
    def test_a_callback_may_wait_for_another_call(self, rank, size):
        def again(future):
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

        time.sleep(0.05 * rank)
        same(dist.all_reduce(values(rank), async_op=True).get_future().then(again).wait(), stacked(size).sum(0) * size)

    @cpu_only
    @on_ranks(2)
    def test_a_forgotten_call_ends_and_lets_go_of_its_tensors(self, rank, size):
        with torch.inference_mode():
            x, outs = values(rank), [zeros(6), zeros(6)]
        alive = weakref.ref(x)
        dist.all_gather(outs, x, async_op=True)
        del x
        dist.barrier()
        same(torch.stack(outs), stacked(size))
        dist.destroy_process_group()
        self.assertIsNone(alive())


class Groups(Case):
    @on_ranks(4)
    def test_subgroups(self, rank, size):
        half, _ = dist.new_subgroups(2)
        dist.all_reduce(x := values(rank), group=half)
        same(x, values(rank) + values(rank ^ 1))
        dist.destroy_process_group(half)
        if RELEASE >= (2, 16):
            dist.broadcast(x := values(rank), rank % 2 + 2, dist.split_group(split_ranks=[[0, 2], [3, 1]]))
            same(x, values(rank % 2 + 2))

    @unittest.skipIf(RELEASE < (2, 16), "a process group has one back end")
    @on_ranks(2, "cpu:tutti,cuda:gloo")
    def test_beside_another_back_end(self, rank, size):
        self.assertEqual(tutti.torch.communicator().rank, rank)
        dist.all_reduce(x := values(rank).cpu())
        same(x, stacked(size).sum(0).cpu())

    @cpu_only
    @on_ranks(2)
    def test_destroying_leaves_nothing_and_a_store_serves_again(self, rank, size):
        for _ in range(3):
            works = [dist.isend(zeros(1), 1 - rank), dist.irecv(zeros(1), 1 - rank), dist.barrier(async_op=True)]
            for work in works:
                work.wait()
            dist.irecv(zeros(1), 1 - rank)
            dist.barrier()
            dist.destroy_process_group()
            self.assertEqual(threading.active_count(), 1)
            with open("/proc/self/maps") as maps:
                self.assertNotIn("memfd:tutti", maps.read())
            dist.init_process_group("tutti", store=self.store, rank=rank, world_size=size)
        dist.barrier()


@cpu_only
class Failures(Case):
    @on_ranks(2)
    def test_timeouts(self, rank, size):
        dist.barrier()
        group = dist.new_group(timeout=timedelta(seconds=8))
        if rank == 0:
            x, message = zeros(2, 3).t(), dist.irecv(zeros(1), 1, group)
            future = dist.all_reduce(x, group=group, async_op=True).get_future()
            with self.assertRaisesRegex(RuntimeError, "PeerTimeoutError.*rank 1"):
                future.wait()
            self.assertTrue(x.isnan().all())
            with self.assertRaisesRegex(tutti.PeerTimeoutError, "rank 1"):
                message.wait()
            with self.assertRaisesRegex(tutti.PeerTimeoutError, "rank 1"):
                group.monitored_barrier(timedelta(milliseconds=10))
        dist.barrier()

    @on_ranks(2)
    def test_a_mismatch(self, rank, size):
        with self.assertRaisesRegex(tutti.Error, "count 1.*count 2|count 2.*count 1"):
            dist.all_reduce(zeros(1 + rank))

    @on_ranks(3)
    def test_a_death(self, rank, size):
        if rank == 2:
            dist.send(zeros(1), 1)
            self.store.wait(["received"])
            os._exit(0)
        if rank == 1:
            dist.recv(zeros(1), 2)
            self.store.set("received", "")
        with self.assertRaisesRegex(tutti.PeerError, "rank 2"):
            dist.recv(zeros(1), 2)
        with self.assertRaisesRegex(tutti.PeerError, "rank 2"):
            dist.all_reduce(zeros(1))

    @on_ranks(2)
    def test_abort_ends_every_wait(self, rank, size):
        if rank == 1:
            dist.recv(zeros(1), 0)
            self.store.wait(["aborted"])
            return
        dist.send(zeros(1), 1)
        works = [dist.all_reduce(zeros(1), async_op=True), dist.isend(zeros(LARGE), 1), dist.irecv(zeros(1), 1)]
        aborter = threading.Timer(0.1, dist.distributed_c10d._abort_process_group)
        world = dist.group.WORLD
        aborter.start()
        for work in works:
            with self.assertRaises(tutti.AbortedError):
                work.wait()
        aborter.join()
        with self.assertRaisesRegex(tutti.UsageError, "closed"):
            world.barrier().wait()
        self.store.set("aborted", "")

    def test_an_exception_ends_a_program_whose_calls_are_pending(self):
        program = """if True:
            import os, sys, time, torch, torch.distributed as dist, tutti.torch, tempfile
            path, (alive, dead) = tempfile.mkdtemp(), os.pipe()
            rank = int(os.fork() == 0)
            dist.init_process_group("tutti", store=dist.FileStore(f"{path}/store", 2), rank=rank, world_size=2)
            if rank:
                os.close(dead), os.read(alive, 1), __import__("shutil").rmtree(path), os._exit(0)
            dist.all_reduce(torch.ones(1), async_op=True).get_future(), dist.isend(torch.ones(1), 1)
            raise KeyError("the cause")"""
        self.assertIn("the cause", self.run_program(sys.executable, "-c", program, status=1).stderr)


if __name__ == "__main__":
    main()
