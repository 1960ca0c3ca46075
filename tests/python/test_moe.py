"""MoE dispatch and combine, and the uneven collectives beside them. All ranks of a job run this file."""

import gc
import importlib.util
import sys
import unittest

import numpy
import tutti
from harness import Case, main

try:
    comm = tutti.Communicator.from_env()
except tutti.UnsupportedError as reason:
    print(f"Skipped: {reason}")
    sys.exit(77)
rank, size = comm.rank, comm.size
LOCAL, TOP_K, HIDDEN, MOST = 3, 4, 24, 6


def create(dtype=numpy.float32, **options):
    return comm.moe(experts=LOCAL * size, top_k=TOP_K, hidden=HIDDEN, max_tokens=MOST, dtype=dtype, **options)


def inputs(source, seed):
    """Small whole numbers, so that every sum is exact."""
    random = numpy.random.default_rng([source, seed])
    tokens = (MOST, 0, 3)[(source + seed) % 3]
    x = random.integers(-3, 4, (tokens, HIDDEN)).astype(numpy.float32)
    ids = random.integers(-1, LOCAL * size, (tokens, TOP_K), numpy.int32)
    return x, ids, random.integers(1, 3, (tokens, TOP_K)).astype(numpy.float32)


def expected(seed):
    """Expert e multiplies by e + 1."""
    x, ids, weights = inputs(rank, seed)
    return x.astype(numpy.float64) * ((ids + 1) * weights).sum(1, keepdims=True)


def run_by_rank(got):
    tokens = numpy.where((got.expert_ids >= 0).any(2, keepdims=True), got.tokens, 0)
    return (tokens * ((got.expert_ids + 1) * got.weights).sum(2, keepdims=True)).astype(numpy.float32)


class NumPy(Case):
    def test_rows_come_by_rank(self):
        moe = create()
        for seed in range(3):
            got = moe.dispatch(*inputs(rank, seed))
            self.assertEqual(got.tokens.shape, (size, MOST, HIDDEN))
            for source in range(size):
                x, ids, weights = inputs(source, seed)
                ours = ids // LOCAL == rank
                self.same(got.expert_ids[source, : len(x)], numpy.where(ours, ids, -1))
                self.same(got.expert_ids[source, len(x) :], -1)
                self.same(got.weights[source, : len(x)], weights * ours)
                self.same(got.tokens[source, : len(x)][ours.any(1)], x[ours.any(1)])
            self.same(moe.combine(got, run_by_rank(got)), expected(seed))
            got.tokens[...] = run_by_rank(got)
            got.tokens *= 2
            self.same(moe.combine(got, got.tokens), 2 * expected(seed))

    def test_quantised_rows_come_by_expert(self):
        moe = create("float16", layout="expert", alignment=4, row_bytes=HIDDEN, scale_bytes=4)
        x, ids, weights = inputs(rank, 0)
        got = moe.dispatch((2 * x).astype(numpy.int8), ids, weights, scales=numpy.full((len(x), 1), 0.5, "float32"))
        self.same(got.offsets, numpy.cumsum([0, *((got.counts + 3) // 4 * 4)]))
        for expert, (first, count) in enumerate(zip(got.offsets, got.counts), rank * LOCAL):
            rows = slice(first, first + count)
            self.same(got.expert_ids[rows], expert)
            got.results[rows] = got.tokens[rows] * got.scales[rows] * (expert + 1)
        out = numpy.empty(x.shape, numpy.float16)
        self.assertIs(moe.combine(got, got.results, out, weighted=True), out)
        self.same(out, expected(0))

    def test_a_dispatch_takes_a_slot_that_is_not_in_flight(self):
        moe = create()
        first = moe.dispatch(*inputs(rank, 0))
        for seed in (1, 2):
            got = moe.dispatch(*inputs(rank, seed))
            self.same(moe.combine(got, run_by_rank(got)), expected(seed))
        self.same(moe.combine(first, run_by_rank(first)), expected(0))
        moe.dispatch(*inputs(rank, 0))
        with self.refused("a later dispatch"):
            moe.combine(first, first.tokens)

    def test_arrays_outlive_the_exchange(self):
        ids = create().dispatch(*inputs(rank, 0)).expert_ids
        before = ids.copy()
        gc.collect()
        self.same(ids, before)

    def test_errors_name_the_argument(self):
        with self.refused("dtype is"):
            create(numpy.int32)
        with self.refused("slots is 0"):
            create(slots=0)
        moe = create()
        x, ids, weights = inputs(0, 0)
        for name, arguments in (
            ("x has the shape", (x[:, :5], ids, weights)),
            ("x has the type", (x.astype(numpy.float16), ids, weights)),
            ("max_tokens", (numpy.concatenate([x, x]), ids, weights)),
            ("expert_ids has the shape", (x, ids.T, weights)),
            ("expert_ids has the type", (x, ids.astype(numpy.int64), weights)),
            ("weights has the shape", (x, ids, weights[1:])),
        ):
            with self.refused(name):
                moe.dispatch(*arguments)
        with self.refused("a row of scales"):
            moe.dispatch(x, ids, scales=x)
        got = moe.dispatch(x, ids)
        with self.refused("results has the shape"):
            moe.combine(got, x)
        with self.refused("results has the type"):
            moe.combine(got, numpy.zeros(got.tokens.shape, numpy.float16))


class Uneven(Case):
    def test_an_all_to_all_with_counts_in_arrays(self):
        counts, out_counts = (numpy.arange(size) + rank) % 3, numpy.empty(size, numpy.int64)
        x = numpy.repeat(10 * rank + numpy.arange(size), counts)[:, None] * numpy.ones(5, numpy.complex64)
        out = numpy.full((2 * size, 5), -1, numpy.complex64)
        comm.all_to_all_v_on_device(x.astype(numpy.complex64), out, counts=counts, out_counts=out_counts)
        self.same(out_counts, counts)
        self.same(out[: counts.sum(), 4], numpy.repeat(10 * numpy.arange(size) + rank, counts))
        self.same(out[counts.sum() :], -1)
        with self.refused("counts has the type int32"):
            comm.all_to_all_v_on_device(out.copy(), out, counts=counts.astype(numpy.int32), out_counts=out_counts)

    def test_an_all_gather_and_a_reduce_scatter(self):
        whole = numpy.repeat(numpy.arange(size), range(size))
        part = numpy.full(rank, rank)
        self.same(comm.all_gather_v(part, numpy.zeros_like(whole), counts=range(size)), whole)
        self.same(comm.reduce_scatter_v(whole + rank, part, counts=range(size), op="max"), [rank + size - 1] * rank)
        with self.refused("not the sum of the counts"):
            comm.all_gather_v(part, whole, counts=[size] * size)


@unittest.skipUnless(importlib.util.find_spec("torch"), "PyTorch is not installed")
class Torch(Case):
    def test_the_arrays_are_tensors_on_the_same_device(self):
        import torch

        moe = create(torch.bfloat16, layout="expert")
        x, ids, weights = (torch.from_numpy(array).to(comm.device) for array in inputs(rank, 0))
        got = moe.dispatch(x.bfloat16(), ids, weights)
        self.assertEqual((got.tokens.dtype, got.tokens.device), (torch.bfloat16, x.device))
        torch.mul(got.tokens, (got.expert_ids + 1)[:, None], out=got.results)
        y = moe.combine(got, got.results, weighted=True)
        self.same(y.float().cpu().numpy(), expected(0))


if __name__ == "__main__":
    main()
