"""All-reduce with RMSNorm. All ranks of a job run this file."""

import importlib.util
import unittest

import numpy
import tutti
from harness import Case, main

comm = tutti.Communicator.from_env()
rank, size = comm.rank, comm.size
TOKENS, HIDDEN, EPS = 5, 40, 0.25


def values(seed, dtype=numpy.float32, shape=(TOKENS, HIDDEN)):
    """Small whole numbers, so that every sum is exact."""
    return numpy.random.default_rng(seed).integers(-4, 5, shape).astype(dtype)


TOTAL, WEIGHT = sum(values(source) for source in range(size)), values(99, shape=HIDDEN)


def norm(rows, weight=WEIGHT):
    return rows / numpy.sqrt((rows * rows).mean(1, keepdims=True) + EPS) * weight


class Norm(Case):
    def test_with_a_residual(self):
        for dtype, tolerance in ((numpy.float32, 1e-5), (numpy.float16, 1e-3)):
            x, residual = values(rank, dtype), values(50, dtype)
            self.assertIs(comm.all_reduce_rms_norm(x, residual, WEIGHT.astype(dtype), eps=EPS), x)
            self.same(residual, TOTAL + values(50))
            numpy.testing.assert_allclose(x, norm(TOTAL + values(50)), rtol=tolerance)

    def test_without_a_residual_and_with_a_bias(self):
        x = comm.all_reduce_rms_norm(values(rank), None, WEIGHT, eps=EPS, weight_bias=1)
        numpy.testing.assert_allclose(x, norm(TOTAL, WEIGHT + 1), rtol=1e-5)

    def test_no_tokens(self):
        self.assertEqual(comm.all_reduce_rms_norm(values(0)[:0], None, WEIGHT, eps=EPS).shape, (0, HIDDEN))

    @unittest.skipUnless(importlib.util.find_spec("ml_dtypes"), "ml_dtypes is not installed")
    def test_the_types_of_ml_dtypes(self):
        from ml_dtypes import bfloat16, float8_e4m3fn

        x, q = values(rank, bfloat16), values(0, float8_e4m3fn)
        comm.all_reduce_rms_norm(x, None, WEIGHT.astype(bfloat16), eps=EPS, quantized=q, scale=numpy.float32([0.5]))
        numpy.testing.assert_allclose(x.astype("f"), norm(TOTAL), rtol=2**-8)
        self.same(q.view("B"), (x.astype("f") * 2).astype(float8_e4m3fn).view("B"))

    def test_quantized_into_bytes(self):
        codes = numpy.arange(256)
        exponents, fractions = codes >> 3 & 15, (codes & 7) / 8
        e4m3 = (1 - 2 * (codes >> 7)) * (fractions + (exponents > 0)) * 2.0 ** (numpy.maximum(exponents, 1) - 7)
        q, scales = values(0, numpy.uint8), numpy.zeros(TOKENS, numpy.float32)
        x = comm.all_reduce_rms_norm(values(rank), None, WEIGHT, eps=EPS, quantized=q, scale=numpy.float32([0.5]))
        numpy.testing.assert_allclose(e4m3[q] * 0.5, x, rtol=2**-4)
        x = comm.all_reduce_rms_norm(values(rank), None, WEIGHT, eps=EPS, quantized=q, token_scales=scales)
        numpy.testing.assert_allclose(scales, abs(x).max(1) / 448, rtol=1e-6)
        numpy.testing.assert_allclose(e4m3[q] * scales[:, None], x, rtol=2**-4)

    def test_bad_arguments_are_named_and_change_nothing(self):
        x, q, frozen = values(rank), values(0, numpy.uint8), values(0)
        frozen.flags.writeable = False
        for pattern, bad in (
            ("x has the shape", {"x": x.ravel()}),
            ("the type of x is .*float64", {"x": values(0, numpy.float64)}),
            ("x is strided", {"x": numpy.asfortranarray(x)}),
            ("residual has the shape", {"residual": values(0).reshape(HIDDEN, TOKENS)}),
            ("residual has the type float16", {"residual": values(0, numpy.float16)}),
            ("residual is read-only", {"residual": frozen}),
            ("x and residual overlap", {"residual": x}),
            ("weight has the shape", {"weight": WEIGHT[1:]}),
            ("eps is -1", {"eps": -1}),
            ("quantized needs either", {"quantized": q}),
            ("quantized has the shape", {"quantized": q[1:], "scale": WEIGHT[:1]}),
            ("quantized has the type int8", {"quantized": q.view("b"), "scale": WEIGHT[:1]}),
            ("scale has 8 bytes", {"quantized": q, "scale": WEIGHT[:2]}),
            ("token_scales has 4 bytes", {"quantized": q, "token_scales": numpy.float32([0])}),
        ):
            with self.refused(pattern):
                comm.all_reduce_rms_norm(**{"x": x, "residual": None, "weight": WEIGHT, "eps": EPS, **bad})
        with self.assertRaisesRegex(tutti.UsageError, "group"), tutti.group():
            comm.all_reduce_rms_norm(x, None, WEIGHT, eps=EPS)
        self.same(comm.all_reduce(x), TOTAL)

    def test_explain(self):
        narrow, wide = (comm.explain("all_reduce_rms_norm", 64, "bfloat16", hidden=hidden) for hidden in (64, 8192))
        self.assertLess(narrow.microseconds, wide.microseconds)
        for collective, hidden in (("all_reduce_rms_norm", None), ("all_reduce_rms_norm", 0), ("all_reduce", 64)):
            with self.refused("hidden"):
                comm.explain(collective, 64, hidden=hidden)


if __name__ == "__main__":
    main()
