"""Trains an MoE layer with its experts in parallel: torchrun --nproc-per-node 2 moe.py"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import runner
import torch
import torch.distributed as dist
import torch.nn.functional as F
import tutti.torch
from torch import Tensor

LEARNING_RATE = 0.5

flags = runner.start(__doc__, tokens=8, hidden=256, width=128, experts=16, top_k=2, steps=4)
RANK, SIZE = dist.get_rank(), dist.get_world_size()
runner.require_multiple("experts", flags.experts, SIZE)
if flags.top_k > flags.experts:
    raise SystemExit(f"--top-k is {flags.top_k}, but there are {flags.experts} experts")


class Layer:
    """Every rank draws the same weights. It keeps the router and its own run of experts."""

    def __init__(self, form: str, rank: int, size: int, dtype: torch.dtype) -> None:
        def draw(*shape: int) -> Tensor:
            return torch.randn(shape) / shape[-2] ** 0.5

        torch.manual_seed(0)
        self.form, self.own = form, torch.arange(flags.experts).chunk(size)[rank]
        self.router = draw(flags.hidden, flags.experts).requires_grad_()
        self.gate_up = draw(flags.experts, flags.hidden, 2 * flags.width)[self.own].to(dtype).requires_grad_()
        self.down = draw(flags.experts, flags.width, flags.hidden)[self.own].to(dtype).requires_grad_()
        self.parameters = [self.router, self.gate_up, self.down]

    def run_experts(self, tokens: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        """Each local expert takes every row, with a weight of 0 if it was not chosen, so that no shape varies."""
        chosen = expert_ids.flatten(0, -2) == self.own[:, None, None]
        shares = (chosen * weights.flatten(0, -2)).sum(2, keepdim=True).to(tokens.dtype)
        gate, up = (tokens.flatten(0, -2) @ self.gate_up).chunk(2, -1)
        return torch.einsum("erw,ewh->rh", F.silu(gate) * up * shares, self.down).view_as(tokens)

    def forward(self, x: Tensor) -> Tensor:
        weights, expert_ids = (x.float() @ self.router).softmax(1).topk(flags.top_k)
        if self.form == "tutti":
            got = tutti.torch.dispatch(x, expert_ids, weights, experts=flags.experts, max_tokens=flags.tokens)
            return tutti.torch.combine(got, self.run_experts(got.tokens, got.expert_ids, got.weights))
        if self.form == "plain":
            return Plain.apply(self.run_experts(*(Plain.apply(each, True) for each in (x, expert_ids, weights))), False)
        if self.form == "alone":  # for timing only: as much work, on copies of this rank's tokens
            return self.run_experts(*(each.repeat(SIZE, 1) for each in (x, expert_ids, weights)))[: len(x)]
        return self.run_experts(x, expert_ids, weights)

    def loss(self, x: Tensor, target: Tensor) -> Tensor:
        """This rank's part of the mean over all tokens."""
        return (self.forward(x) - target).float().square().sum() / (SIZE * flags.tokens * flags.hidden**0.5)

    def update(self, loss: Tensor, x: Tensor) -> Sequence[Tensor]:
        """One step of SGD. It gives the gradients of `x` and of the parameters."""
        of_x, *gradients = torch.autograd.grad(loss, [x, *self.parameters])
        if self.form in ("tutti", "plain"):
            dist.all_reduce(gradients[0], group=flags.plain_group if self.form == "plain" else None)
        with torch.no_grad():
            torch._foreach_add_(self.parameters, gradients, alpha=-LEARNING_RATE)
        return of_x, *gradients


class Plain(torch.autograd.Function):  # type: ignore[misc]
    """For --time: an all-gather or a reduce-scatter, each of which is the other's backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gathers: bool) -> Tensor:
        ctx.gathers = gathers
        return run_plain(x, gathers)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return run_plain(gradient, not ctx.gathers), None


all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def run_plain(x: Tensor, gathers: bool) -> Tensor:
    out = x.new_empty(len(x) * SIZE if gathers else len(x) // SIZE, x.shape[1])
    (all_gather if gathers else reduce_scatter)(out, x.contiguous(), group=flags.plain_group)
    return out


def draw_batch() -> Tensor:
    """The inputs and targets of all ranks."""
    torch.manual_seed(1)
    return torch.randn(2, SIZE * flags.tokens, flags.hidden)


def build(form: str, dtype: torch.dtype) -> runner.Step:
    layer = Layer(form, RANK, SIZE, dtype)
    x, target = (each.chunk(SIZE)[RANK].to(dtype, copy=True) for each in draw_batch())
    loss_of = runner.compiled(layer.loss, flags)
    x.requires_grad_()
    return runner.captured(lambda: layer.update(loss_of(x, target), x), layer.parameters, flags)


def check(form: str) -> None:
    step, whole, pairs = build(form, torch.float32), Layer("whole", 0, 1, torch.float32), []
    x, target = draw_batch()
    x.requires_grad_()
    for _ in range(flags.steps):
        of_x, of_router, of_gate_up, of_down = whole.update(whole.loss(x, target), x)
        wanted = of_x.chunk(SIZE)[RANK], of_router, of_gate_up.chunk(SIZE)[RANK], of_down.chunk(SIZE)[RANK]
        pairs += [(found.clone(), each) for found, each in zip(step(), wanted)]
    runner.compare(f"{form}, gradients of {flags.steps} steps", pairs)


runner.run(flags, check, build)
