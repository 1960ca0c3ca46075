"""torch.ops.tutti, eager and compiled, against one process; and the examples that use it."""

from torch_ranks import DEVICE, ON_GPU, RELEASE, on_ranks  # isort: skip

import functools
import sys
import weakref

import torch
import torch._dynamo  # or every rank would import it
import torch.distributed as dist
import tutti.torch
from harness import ROOT, Case, main
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

EXPERTS, TOP_K, HIDDEN, MOST, EPS = 6, 3, 16, 5, 1e-3
FEWEST_COMPILED = 0 if RELEASE >= (2, 16) else 1


def random(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def compiled(function, backend="aot_eager"):
    return torch.compile(function, fullgraph=True, backend=backend)


def two_norms(x, residual, weight, group, q, scales):
    x = tutti.torch.all_reduce_rms_norm(x * 1, residual, weight, eps=EPS, group=group)
    return tutti.torch.all_reduce_rms_norm(x, None, weight, eps=EPS, weight_bias=1, quantized=q, token_scales=scales)


def inputs(source, tokens):
    """x and the weights of three layers, and their routing, with skipped and repeated choices."""
    ids = torch.randint(-1, EXPERTS, (3, tokens, TOP_K), generator=torch.Generator().manual_seed(source))
    x, weights = random(source, tokens, HIDDEN), random(source + 10, 3, tokens, TOP_K)
    return x.requires_grad_(), weights.requires_grad_(), ids.to(DEVICE)


def run_experts(x, ids, weights, gains):
    """Another rank's choice has the weight 0 but gets a gradient, which the backward pass must drop."""
    return (weights[..., None] * (x[..., None, :] * gains[ids.long()]).tanh()).sum(-2)


def parallel_layer(x, ids, weights, gains):
    got = tutti.torch.dispatch(x, ids, weights, experts=EXPERTS, max_tokens=MOST)
    return tutti.torch.combine(got, run_experts(got.tokens, got.expert_ids, got.weights, gains))


def whole_layer(x, ids, weights, gains):
    return run_experts(x, ids, weights * (ids >= 0), gains)


def three_layers(layer, x, weights, ids, gains):
    for number in range(3):
        x = x + layer(x, ids[number], weights[number], gains)
    return x


class Operators(Case):
    def check_norm(self, function, rank, size):
        x, residual, weight = random(rank, 4, HIDDEN), random(20, 4, HIDDEN), random(21, HIDDEN)
        q, scales = torch.empty_like(x, dtype=torch.float8_e4m3fn), x.new_empty(4)
        total = residual + sum(random(source, 4, HIDDEN) for source in range(size))
        y = function(x, residual, weight, dist.group.WORLD, q, scales)
        assert_close(residual, total)
        first = torch.rms_norm(total, [HIDDEN], weight, EPS)
        assert_close(y, torch.rms_norm(first * size, [HIDDEN], weight + 1, EPS))
        assert_close(q.float() * scales[:, None], y, rtol=2**-4, atol=1e-4)

    def check_moe(self, model, rank, counts):
        gains, wanted_gains = (random(30, EXPERTS, HIDDEN).requires_grad_() for _ in range(2))
        for source, tokens in enumerate(counts):
            x, weights, ids = inputs(source, tokens)
            y = three_layers(whole_layer, x, weights, ids, wanted_gains)
            y.square().sum().backward()
            if source == rank:
                wanted = y, x.grad, weights.grad
        x, weights, ids = inputs(rank, counts[rank])
        y = model(x, weights, ids, gains)
        y.square().sum().backward()
        dist.all_reduce(gains.grad)
        assert_close((y, x.grad, weights.grad, gains.grad), (*wanted, wanted_gains.grad), rtol=1e-3, atol=1e-3)

    @on_ranks(3)
    def test_eager(self, rank, size):
        self.check_norm(two_norms, rank, size)
        for layer in (parallel_layer, functools.partial(checkpoint, parallel_layer, use_reentrant=False)):
            for counts in ((MOST, 2, 4), (0, MOST, 1)):
                self.check_moe(functools.partial(three_layers, layer), rank, counts)

    @on_ranks(2)
    def test_compiled(self, rank, size):
        self.check_norm(compiled(two_norms), rank, size)
        model = compiled(functools.partial(three_layers, parallel_layer))
        for counts in ((MOST, 2), (3, FEWEST_COMPILED)):
            self.check_moe(model, rank, counts)
        if FEWEST_COMPILED:
            with self.assertRaisesRegex(RuntimeError, "x has no tokens"):
                self.check_moe(model, rank, (0, 0))

        def checkpointed(*arguments):
            return checkpoint(parallel_layer, *arguments, use_reentrant=False)

        if RELEASE >= (2, 16):
            self.check_moe(compiled(lambda *arguments: three_layers(checkpointed, *arguments)), rank, (2, MOST))

    @on_ranks(2, patience=900)
    def test_inductor(self, rank, size):
        torch._inductor.config.compile_threads = 1
        self.check_norm(compiled(two_norms, "inductor"), rank, size)
        self.check_moe(
            compiled(functools.partial(three_layers, parallel_layer), "inductor"), rank, (MOST, FEWEST_COMPILED)
        )

    @on_ranks(3)
    def test_a_subgroup_with_two_dispatches_in_flight(self, rank, size):
        group = dist.new_group([1, 2])
        if rank == 0:
            return
        x, ids = random(rank, 2, HIDDEN).bfloat16(), torch.tensor([[0], [1]], device=DEVICE)
        first = tutti.torch.dispatch(x * torch.nan, ids, experts=2, max_tokens=2, group=group)
        second = tutti.torch.dispatch(x, ids.flip(0), experts=2, max_tokens=2, group=group)
        self.assertTrue(first.tokens[:, rank - 1].isnan().all() and second.tokens[:, rank - 1].eq(0).all())
        self.assertEqual(second.expert_ids[:, 2 - rank].tolist(), [[rank - 1]] * 2)
        self.assertEqual(tutti.torch.combine(first, torch.full_like(first.tokens, rank))[:, 0].tolist(), [1, 2])
        self.assertTrue(torch.equal(tutti.torch.combine(second, second.tokens), x))
        exchanges = [weakref.ref(each) for each in tutti.torch.find_queue(group, x.device).exchanges.values()]
        dist.destroy_process_group(group)
        self.assertEqual([each() for each in exchanges], [None, None])

    @on_ranks(2)
    def test_bad_arguments_are_named_and_leave_the_group_usable(self, rank, size):
        (x, weights, ids), weight = inputs(rank, 4), random(0, HIDDEN)
        dispatch = functools.partial(tutti.torch.dispatch, experts=EXPERTS, max_tokens=MOST)
        norm = functools.partial(tutti.torch.all_reduce_rms_norm, eps=EPS)
        got, gloo = dispatch(x, ids[0]), dist.new_group(backend="gloo")
        for pattern, call in (
            ("x has the shape", lambda: dispatch(x[0], ids[0])),
            ("expert_ids has the shape", lambda: dispatch(x, ids[0, 1:])),
            ("expert_ids has the type float32", lambda: dispatch(x, weights[0].detach())),
            ("weights has the shape", lambda: dispatch(x, ids[0], weights[0, 1:])),
            ("max_tokens is 3", lambda: dispatch(x, ids[0], max_tokens=3)),
            ("max_tokens is -1", lambda: dispatch(x, ids[0], max_tokens=-1)),
            ("experts is 5", lambda: dispatch(x, ids[0], experts=5)),
            ("results has the shape", lambda: tutti.torch.combine(got, got.tokens[0])),
            ("results has the shape", lambda: tutti.torch.combine(got, got.tokens[:, 1:])),
            ("results is torch.float64", lambda: tutti.torch.combine(got, got.tokens.double())),
            ("x requires one", lambda: norm(x, None, weight)),
            ("weight requires one", lambda: norm(x.detach(), None, torch.nn.Parameter(weight))),
            ("gloo, and not tutti", lambda: norm(x.detach(), None, weight, group=gloo)),
        ):
            with self.refused(pattern):
                call()
        saved = x.detach().clone()
        loss = (saved * x).sum()
        with torch.no_grad():
            norm(saved, None, torch.nn.Parameter(weight))
        with self.assertRaisesRegex(RuntimeError, "modified by an inplace operation"):
            loss.backward()


class Examples(Case):
    def check(self, name, *flags):
        launcher = sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"
        program = ROOT / "examples/models" / name, "--hidden", 64, "--compile", "aot_eager", *flags
        # NCCL may refuse ranks that share a GPU.
        timed = () if ON_GPU else ("--time", 1)
        words = *launcher, "--nproc-per-node", 2, *program, *timed
        output = self.run_program(*words, GLOO_SOCKET_IFNAME="lo").stdout
        self.assertRegex(output, "tutti, .* equal to one process")
        if timed:
            self.assertRegex(output, r"(?s)plain, .* equal to one process.*tutti: [\d.]+ us a step")

    def test_decoding(self):
        self.check("decode.py", "--heads", 4, "--kv-heads", 2)

    def test_moe(self):
        self.check("moe.py", "--experts", 4)


if __name__ == "__main__":
    main()
