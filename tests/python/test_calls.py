"""Every call, on NumPy's arrays. All ranks of a job of three or more run this file."""

import copy
import gc
import importlib.util
import sys
import tempfile
import typing
import unittest
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy
import tutti
from harness import Case, main

comm = tutti.Communicator.from_env()
rank, size = comm.rank, comm.size
RANKS = range(size)
NEXT, PREVIOUS = (rank + 1) % size, (rank - 1) % size
REDUCIBLE = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64"]


def values(of, count=6, dtype="float32"):
    return ((numpy.arange(count) * (of + 2) + of) % 5 + 1).astype(dtype)


def stacked(count=6, dtype="float32"):
    return numpy.stack([values(of, count, dtype) for of in RANKS])


def frozen(array):
    array.flags.writeable = False
    return array


class Foreign:
    """An array that offers nothing but DLPack, as PyTorch's does."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class Collectives(Case):
    def test_all_reduce_of_every_type_and_operator(self):
        folds = {"sum": numpy.sum, "prod": numpy.prod, "max": numpy.max, "min": numpy.min, "avg": numpy.mean}
        for dtype in REDUCIBLE:
            for op, fold in folds.items():
                x = values(rank, dtype=dtype)
                self.assertIs(comm.all_reduce(x, op=op), x)
                self.same(x, fold(stacked(dtype="float64"), axis=0).astype(dtype))

    def test_signed_and_unsigned_types_are_told_apart(self):
        for dtype in REDUCIBLE[:6]:
            x = numpy.array([-1 if rank == 0 else 1]).astype(dtype)
            self.same(comm.all_reduce(x, op="max"), 1 if dtype[0] == "i" else numpy.iinfo(dtype).max)

    def test_out_leaves_a_read_only_input_alone(self):
        x, out = frozen(values(rank, 300_007)), numpy.zeros(300_007, "float32")
        self.assertIs(comm.all_reduce(x, out=out), out)
        self.same(out, stacked(300_007).sum(axis=0))
        self.same(x, values(rank, 300_007))

    def test_a_view_is_changed_in_place_and_nothing_around_it(self):
        whole = numpy.ones((4, 3))
        comm.all_reduce(whole[1:3])
        self.same(whole[:, 0], [1, size, size, 1])

    def test_odd_shapes(self):
        self.same(comm.all_reduce(numpy.array(2.0)), 2 * size)
        self.same(comm.all_reduce(numpy.ones((0, 4))[:, ::2]).shape, (0, 2))
        self.same(comm.all_reduce(numpy.ones((1, 5)).T), numpy.full((5, 1), size))

    def test_an_array_of_another_framework_has_the_same_types(self):
        for dtype in [*REDUCIBLE, "complex64"]:
            out = numpy.zeros((size, 6), dtype)
            comm.all_gather(values(rank, dtype=dtype), Foreign(out))
            self.same(out, stacked(dtype=dtype))
        x = values(rank)
        comm.all_reduce(Foreign(x))
        self.same(x, stacked().sum(axis=0))

    def test_a_subclass_is_an_array(self):
        self.same(comm.all_reduce(frozen(numpy.ones(3).view(numpy.recarray)), numpy.zeros(3)), size)

    def test_reduce(self):
        x, out = values(rank), numpy.zeros(6, "float32")
        comm.reduce(x, out, root=1, op="max")
        self.same(out, stacked().max(axis=0) if rank == 1 else 0)
        comm.reduce(x, root=2)
        self.same(x, stacked().sum(axis=0) if rank == 2 else values(rank))

    def test_broadcast(self):
        self.same(comm.broadcast(values(rank), root=1), values(1))
        self.same(comm.broadcast(frozen(values(0)) if rank == 0 else None, numpy.zeros(6, "float32")), values(0))

    def test_all_gather(self):
        self.same(comm.all_gather(values(rank), out=numpy.zeros((size, 6), "float32")), stacked())
        whole = numpy.zeros((size, 6), "float32")
        whole[rank] = values(rank)
        self.same(comm.all_gather(whole[rank], out=whole), stacked())

    def test_reduce_scatter(self):
        x, expected = values(rank, 2 * size).reshape(size, 2), stacked(2 * size).reshape(size, size, 2)[:, rank]
        self.same(comm.reduce_scatter(x, numpy.zeros(2, "float32"), op="min"), expected.min(axis=0))
        self.same(comm.reduce_scatter(x, x[rank]), expected.sum(axis=0))

    def test_gather_and_scatter(self):
        whole = numpy.zeros((size, 6), "float32") if rank == 2 else None
        comm.gather(values(rank), whole, root=2)
        if rank == 2:
            self.same(whole, stacked())
        self.same(comm.scatter(whole, numpy.zeros(6, "float32"), root=2), values(rank))

    def test_all_to_all(self):
        x, expected = numpy.repeat([10 * rank + to for to in RANKS], 2), numpy.repeat([10 * r + rank for r in RANKS], 2)
        self.same(comm.all_to_all(x, numpy.zeros_like(x)), expected)
        self.same(comm.all_to_all(x), expected)

    def test_all_to_all_v(self):
        counts, out_counts = numpy.array([rank + 2 * to for to in RANKS]), [r + 2 * rank for r in RANKS]
        for dtype in ("float64", "int16"):
            x = numpy.repeat([10 * rank + to for to in RANKS], counts).astype(dtype)
            out = comm.all_to_all_v(x, numpy.full(sum(out_counts), -1, dtype), counts=counts, out_counts=out_counts)
            self.same(out, numpy.repeat([10 * r + rank for r in RANKS], out_counts))

    def test_all_to_all_v_with_offsets_leaves_gaps(self):
        x, out, ones = numpy.arange(size + 3, dtype="int16") + 10 * rank, numpy.full(2 * size, -1, "int16"), [1] * size
        backwards = [2 * r for r in reversed(RANKS)]
        comm.all_to_all_v(x, out, counts=ones, out_counts=ones, offsets=range(1, size + 1), out_offsets=backwards)
        self.same(out[backwards], [10 * r + rank + 1 for r in RANKS])
        self.same(out[1::2], -1)

    def test_types_that_cannot_be_reduced_can_be_moved(self):
        for dtype in ("bool", "complex128"):
            out = numpy.zeros((size, 6), dtype)
            self.same(comm.all_gather(values(rank, dtype=dtype), out), stacked(dtype=dtype))
            with self.refused(f"cannot reduce the type {dtype}"):
                comm.all_reduce(out)

    def test_types_that_are_no_numbers_can_be_moved(self):
        for dtype in ("datetime64[s]", "S3", "U100", "float32,int16", numpy.clongdouble):
            every = stacked(dtype="int64").astype(dtype)
            out = comm.all_gather(every[rank], numpy.zeros((size, 6), dtype))
            self.same(out, every)
            with self.refused("cannot reduce the type"):
                comm.all_reduce(out)

    @unittest.skipUnless(importlib.util.find_spec("ml_dtypes"), "ml_dtypes is not installed")
    def test_the_types_of_ml_dtypes(self):
        import ml_dtypes

        for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"):
            dtype = getattr(ml_dtypes, name)
            x = comm.all_reduce(values(rank, dtype=dtype), op="prod")
            self.same(x.astype("float32"), stacked().prod(axis=0).astype(dtype).astype("float32"))
        with self.refused("cannot reduce the type int4"):
            comm.all_reduce(numpy.zeros(4, ml_dtypes.int4))

    def test_bitwise_operators(self):
        every = stacked(dtype="int16") * 1234 | 0x101
        for op, function in (("and", numpy.bitwise_and), ("or", numpy.bitwise_or), ("xor", numpy.bitwise_xor)):
            self.same(comm.all_reduce(every[rank].copy(), op=op), function.reduce(every))
        with self.refused("op is 'xor', which takes only integers"):
            comm.all_reduce(values(rank), op="xor")

    def test_a_scaled_sum(self):
        op, expected = tutti.ScaledSum(numpy.float32([rank - 0.5])), (numpy.arange(size) - 0.5) @ stacked()
        self.same(comm.all_reduce(values(rank), op=op), expected)
        with tutti.group():
            x = comm.all_reduce(values(rank), op=op)
        self.same(x, expected)
        with self.refused("scale must be one element of float64, not 1 of float32"):
            comm.all_reduce(values(rank, dtype="float64"), op=op)

    def test_a_plan_is_generated_stored_and_run(self):
        made = tutti.Plan.generate("ring", "all_gather", [size])
        with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
            print(made.write("json"), file=file, flush=True)
            plan = tutti.Plan.load(Path(file.name))
        self.assertEqual((plan.collective, plan.ranks, plan.steps), ("all_gather", size, made.steps))
        out = numpy.zeros((size, 6), "float32")
        with comm.split(0) as own:
            own.run_plan(plan, values(rank), out)
            self.same(out, stacked())
            self.assertNotIn(plan.name, own.explain("all_gather", 6).algorithm)
            own.add_plan(plan)
            self.assertIn(plan.name, own.explain("all_gather", 6).algorithm)
        with self.refused("collective is 'mix'; it must be 'all_reduce', "):
            tutti.Plan.generate("ring", "mix", [size])

    def test_explanations(self):
        small, large = (comm.explain("all_reduce", count, "bfloat16") for count in (1, 1 << 24))
        self.assertLess(small.microseconds, large.microseconds)
        across = tutti.explain("all_reduce", 1 << 30, ranks=16, hosts=2)
        self.assertIn(across.winner, across.candidates)
        self.assertNotIn("mesh", across.winner.algorithm)
        with self.refused("dtype is 'real'"):
            comm.explain("all_reduce", 1, "real")

    def test_registration(self):
        x = numpy.asarray(tutti.allocate(1 << 22)).view("float32")
        with comm.register(x) as registration:
            self.assertTrue(registration.shared)
            x[:] = values(rank, x.size)
            self.same(comm.all_reduce(x), stacked(x.size).sum(axis=0))
            alive = weakref.ref(x)
            del x
            self.assertIsNotNone(alive())
        self.assertIsNone(alive())
        self.assertFalse(comm.register(values(rank)).shared)

    def test_calls_keep_no_references(self):
        x, out = values(rank, size), values(rank, size)
        before = sys.getrefcount(x), sys.getrefcount(out)
        for lend in (numpy.asarray, Foreign):
            comm.all_reduce(lend(x), lend(out))
            comm.all_to_all_v(lend(x), lend(out), counts=[1] * size, out_counts=[1] * size)
            with tutti.group():
                comm.all_reduce(lend(x))
            with self.refused("size"):
                comm.all_gather(lend(x), lend(out))
            with self.refused("strided"):
                comm.all_reduce(lend(x[::2]), lend(out))
            with self.assertRaises(TypeError):
                comm.all_to_all_v(None, lend(out), counts=[], out_counts=[])
        self.assertEqual((sys.getrefcount(x), sys.getrefcount(out)), before)


class Streams(Case):
    def test_what_the_producer_of_a_gpu_array_is_asked_for(self):
        class Pretender:
            def __init__(self, device_type):
                self.device_type = device_type

            def __dlpack_device__(self):
                return self.device_type, 0

            def __dlpack__(self, stream):
                asked.append(stream)
                return numpy.ones(1).__dlpack__()

        asked = []
        modern = SimpleNamespace(__cuda_stream__=lambda: (0, 50))
        for device_type, default in ((2, 1), (10, 0)):  # CUDA and ROCm
            asked.clear()
            for stream in (None, 0, 20, SimpleNamespace(cuda_stream=30), SimpleNamespace(ptr=40), modern):
                comm.all_reduce(Pretender(device_type), stream=stream)
            self.assertEqual(asked, [default, default, 20, 30, 40, 50])


class Groups(Case):
    def test_a_ring_of_messages_too_large_to_buffer(self):
        x, out = values(rank, 3_000_000), numpy.zeros(3_000_000, "float32")
        with tutti.group():
            comm.send(x, NEXT)
            comm.recv(out, PREVIOUS)
        self.same(out, values(PREVIOUS, 3_000_000))

    def test_only_the_outermost_end_runs_and_arrays_live_until_then(self):
        x, out = values(rank), numpy.zeros(6, "float32")
        alive = weakref.ref(x)
        with tutti.group():
            with tutti.group():
                comm.all_reduce(x, out)
            del x
            gc.collect()
            self.assertIsNotNone(alive())
            self.same(out, 0)
        self.same(out, stacked().sum(axis=0))
        self.assertIsNone(alive())

    def test_after_an_exception_nothing_runs(self):
        x = values(rank)
        with self.assertRaises(KeyError), tutti.group():
            comm.all_reduce(x)
            raise KeyError
        self.same(x, values(rank))
        self.same(comm.all_reduce(x), stacked().sum(axis=0))

    def test_a_refusal_that_is_caught_still_fails_the_whole(self):
        x, closed = values(rank), comm.split(0)
        closed.close()
        for kind, cause, call in (
            (tutti.ArgumentError, "root is 99", lambda: comm.broadcast(x, root=99)),
            (tutti.ArgumentError, "x is strided", lambda: comm.all_reduce(x[::2])),
            (tutti.ArgumentError, "not list", lambda: comm.all_reduce([1])),
            (tutti.ArgumentError, "the root needs out", lambda: comm.gather(x, root=rank)),
            (tutti.ArgumentError, "both None", lambda: comm.broadcast(None)),
            (tutti.ArgumentError, "not iterable", lambda: comm.all_to_all_v(x, x, counts=1, out_counts=1)),
            (tutti.ArgumentError, "stream is", lambda: comm.barrier(stream="main")),
            (tutti.ArgumentError, "nbytes is -1", lambda: comm.symmetric(-1)),
            (tutti.UsageError, "closed", lambda: closed.send(x, 0)),
            (tutti.UsageError, "inside a group", lambda: comm.split(0)),
        ):
            with self.assertRaisesRegex(kind, cause), tutti.group():
                comm.all_reduce(x)
                self.assertRaisesRegex((kind, TypeError), cause, call)
            self.same(x, values(rank))
        with tutti.group():
            comm.all_reduce(x)
        self.same(x, stacked().sum(axis=0))

    def test_no_communicator_is_made_in_one(self):
        with self.assertRaisesRegex(tutti.UsageError, "inside a group"), tutti.group():
            comm.split(0)


class Communicators(Case):
    def test_split_orders_by_key(self):
        members = [r for r in reversed(RANKS) if r % 2 == rank % 2]
        with comm.split(rank % 2, key=-rank) as half:
            self.assertEqual((half.rank, half.size), (members.index(rank), len(members)))
            self.same(half.all_gather(numpy.array([rank]), numpy.zeros(half.size, int)), members)

    def test_a_rank_may_join_no_child(self):
        child = comm.split(None if rank == 0 else 7)
        self.assertEqual(child and child.size, None if rank == 0 else size - 1)

    def test_an_id_travels_by_any_means(self):
        id = comm.broadcast(numpy.frombuffer(bytearray(tutti.create_id()), "uint8"))
        with tutti.Communicator(id.tobytes(), NEXT, size) as other:
            self.same(other.broadcast(numpy.array([rank])), size - 1)
            other.barrier()

    def test_call_options_hold_within_their_block(self):
        with comm.call_options(algorithms="pairwise"):
            with comm.call_options(algorithms="ring", max_blocks=1):
                self.same(comm.all_reduce(numpy.ones(9)), size)
            with self.refused("no algorithm that the call's options allow"):
                comm.all_reduce(numpy.ones(9))
        self.same(comm.all_reduce(numpy.ones(9)), size)

    def test_suspending_frees_its_memory(self):
        held = comm.memory()
        comm.suspend()
        self.assertLess(comm.memory(), held / 10)
        with self.assertRaisesRegex(tutti.UsageError, "suspended"):
            comm.all_reduce(numpy.ones(9))
        comm.resume()
        self.same(comm.all_reduce(numpy.ones(9)), size)

    def test_newcomers_join_by_an_id(self):
        members = comm.split(0 if rank < 2 else None)
        id = numpy.frombuffer(bytearray(members.grow_id() if rank == 1 else 256), "uint8")
        comm.broadcast(id, root=1)
        with members.grow(size) if members else tutti.Communicator(id.tobytes(), rank, size) as grown:
            self.assertEqual(grown.rank, rank)
            self.same(grown.all_reduce(numpy.ones(9)), size)

    def test_settings_can_be_read(self):
        self.assertEqual(tutti.setting("TUTTI_DEVICE"), "cpu")
        with self.refused("no setting named NCCL_NONSENSE"):
            tutti.setting("NCCL_NONSENSE")

    def test_a_closed_one_refuses_calls(self):
        with comm.split(0) as child:
            self.assertEqual(repr(child), f"<tutti.Communicator: rank {rank} of {size} on {comm.device}>")
        child.close()
        with self.assertRaisesRegex(tutti.UsageError, "closed"):
            child.barrier()

    def test_it_cannot_be_copied(self):
        with self.assertRaisesRegex(TypeError, "create_id"):
            copy.copy(comm)


class SymmetricBuffers(Case):
    def test_every_copy_is_an_array_that_keeps_the_buffer(self):
        buffer = comm.symmetric(8 * size, host=True)
        copies = [numpy.asarray(buffer.of_rank(of)).view("int64") for of in RANKS]
        own = numpy.asarray(buffer).view("int64")
        del buffer
        gc.collect()
        for theirs in copies:
            theirs[rank] += rank + 1
        comm.barrier()
        self.same(own, numpy.arange(size) + 1)

    def test_a_window_takes_puts(self):
        window = comm.window(32)
        window.put(values(rank), NEXT, offset=8)
        window.signal(NEXT)
        window.wait(PREVIOUS, 2)
        self.same(numpy.asarray(window).view("float32"), [0, 0, *values(PREVIOUS)])
        with self.refused("go past the 32"):
            window.put(values(rank), NEXT, offset=12)

    def test_one_on_the_host_supports_dlpack(self):
        buffer = comm.symmetric(8, host=True)
        comm.broadcast(numpy.arange(8, dtype="uint8"), Foreign(buffer))
        self.same(numpy.asarray(buffer), range(8))

    def test_one_that_is_dropped_is_unmapped(self):
        with comm.split(0) as child:
            buffer = child.symmetric(12288, host=True)
            buffer.channels("memory", "port")
        line = f"{buffer.address:x}-{buffer.address + 12288:x} "
        self.assertIn(line, Path("/proc/self/maps").read_text())
        with self.assertRaisesRegex(tutti.UsageError, "closed"):
            buffer.channels()
        del buffer
        gc.collect()
        self.assertNotIn(line, Path("/proc/self/maps").read_text())

    def test_refusals(self):
        buffer = comm.symmetric(100, host=True)
        with self.refused("nbytes is -1"):
            comm.symmetric(-1)
        with self.refused("'net' is no kind"):
            buffer.channels("net")
        with self.refused("count is 0"):
            buffer.channels(count=0)
        with self.refused("the ranks are 0 to"):
            buffer.of_rank(size)
        with self.assertRaisesRegex(tutti.UnsupportedError, "no multicast"):
            buffer.channels("switch")
        with self.assertRaisesRegex(tutti.MismatchError, "101 bytes"):
            comm.symmetric(100 + rank, host=True)
        self.assertEqual(typing.get_args(tutti.Kind), ("memory", "port", "switch"))
        self.assertFalse(hasattr(buffer, "__cuda_array_interface__"))
        self.assertRaises(TypeError, copy.copy, buffer)


class Refusals(Case):
    def tearDown(self):
        self.same(comm.all_reduce(numpy.ones(1)), size)

    def test_strided_arrays(self):
        for x in (numpy.ones(8)[::2], numpy.ones(8)[::-1], numpy.ones((2, 3)).T, numpy.ones((2, 3))[:, :2]):
            with self.refused("x is strided"):
                comm.all_reduce(x)
            with self.refused("out is strided"):
                comm.all_reduce(numpy.ones(x.size), x)
            with self.refused("x is strided"):
                comm.all_reduce(Foreign(x))

    def test_read_only_arrays(self):
        x = frozen(numpy.ones(4))
        with self.refused("x .*read-only"):
            comm.all_reduce(x)
        with self.refused("x .*read-only"):
            comm.recv(x, NEXT)
        if numpy.lib.NumpyVersion(numpy.__version__) >= "2.1.0":
            with self.refused("x .*read-only"):
                comm.all_reduce(Foreign(x))
        with self.refused("out .*read-only"):
            comm.all_reduce(numpy.ones(4), x)

    def test_wrong_sizes(self):
        four, five = numpy.ones(4), numpy.ones(5)
        with self.refused("the size of out is 5, but it must be that of x, 4"):
            comm.all_reduce(four, five)
        with self.refused(f"the size of out is 5, but it must be {4 * size}"):
            comm.all_gather(four, five)
        with self.refused(f"the size of x is 4, but it must be {5 * size}"):
            comm.reduce_scatter(four, five)
        with self.refused(f"no multiple of the {size} ranks"):
            comm.all_to_all(numpy.ones(size + 1))
        with self.refused("the root needs out"):
            comm.gather(four, root=rank)
        for counts, cause in (([5] * size, "does not hold"), ([-1] * size, "does not hold"), ([1], "has 1 counts")):
            with self.refused(cause):
                comm.all_to_all_v(four, five, counts=counts, out_counts=[1] * size)

    def test_slices_that_do_not_fit(self):
        def call(x_size, out_size, **offsets):
            ones = [1] * size
            comm.all_to_all_v(numpy.ones(x_size), numpy.ones(out_size), counts=ones, out_counts=ones, **offsets)

        for wrong in (size - 1, size + 1):
            with self.refused(f"the size of x is {wrong}, but its counts add up to {size}"):
                call(wrong, size)
            with self.refused(f"the size of out is {wrong}, but its counts add up to {size}"):
                call(size + 1, wrong, offsets=RANKS)
        with self.refused(f"the slice of rank {size - 1} ends at {size + 1}"):
            call(size, size, offsets=range(1, size + 1))
        with self.refused("does not hold the offsets"):
            call(size, size, offsets=[-1] * size)
        with self.refused("the slices of ranks 0 and 1 overlap in out"):
            call(size, size, offsets=[0] * size, out_offsets=[0] * size)

    def test_wrong_types(self):
        with self.refused("x has the type float64, but out has int64"):
            comm.all_reduce(numpy.ones(4), numpy.ones(4, "int64"))
        with self.assertRaisesRegex(TypeError, "x must be an array .* not list"):
            comm.all_reduce([1.0])
        with self.assertRaisesRegex(TypeError, "out must be an array .* not NoneType"):
            comm.all_gather(numpy.ones(4), None)
        with self.refused("byte order"):
            comm.all_reduce(numpy.ones(4, ">f4"))
        for dtype in (object, [("pointer", object)]):
            with self.refused("elements point into this process's memory"):
                comm.broadcast(numpy.zeros(4, dtype))
        with self.refused(r"x has the type datetime64\[s\], but out has datetime64\[D\]"):
            comm.broadcast(numpy.zeros(4, "M8[s]"), numpy.zeros(4, "M8[D]"), root=rank)
        with self.refused("x is strided"):
            comm.broadcast(numpy.zeros(4, "f4,i4")[::2])
        with self.refused("x is read-only"):
            comm.broadcast(frozen(numpy.zeros(4, "f4,i4")))

    def test_other_arguments(self):
        x = numpy.ones(8)
        with self.refused("op is 'mean'; it must be 'sum'"):
            comm.all_reduce(x, op="mean")
        with self.refused(f"root is {size}"):
            comm.broadcast(x, root=size)
        with self.refused("^all_reduce: x and out overlap"):
            comm.all_reduce(x[:4], x[2:6])
        with self.refused("^all_reduce: out is .* not aligned"):
            comm.all_reduce(x[:1], numpy.zeros(9, "uint8")[1:].view("float64"))
        with self.refused(rf"^all_to_all_v: counts\[{rank}\] is 1 but out_counts\[{rank}\] is 0"):
            comm.all_to_all_v(x[:size], x[:0], counts=[1] * size, out_counts=[0] * size)
        with self.refused("stream is 'main'"):
            comm.barrier(stream="main")
        with self.refused("'fastest'; the built-in ones are auto, mesh, .*ring"):
            comm.set_algorithm("fastest")
        with self.refused("color is -1"):
            comm.split(-1)
        with self.refused("device is 'tpu'"):
            tutti.Communicator.from_env(device="tpu")
        for timeout in (0, -1, float("nan")):
            with self.refused(f"^timeout is {timeout}"):
                tutti.Communicator.from_env(timeout=timeout)
        with self.refused("id has 3 bytes"):
            tutti.Communicator(b"abc", 0, 1)
        with self.refused("^Communicator: rank is 2"):
            tutti.Communicator(tutti.create_id(), 2, 2)


if __name__ == "__main__":
    main()
