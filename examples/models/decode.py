"""Tensor-parallel decoding of a Llama-shaped model with the fused norm: torchrun --nproc-per-node 2 decode.py"""

from __future__ import annotations

from collections.abc import Sequence

import runner
import torch
import torch.distributed as dist
import torch.nn.functional as F
import tutti.torch
from torch import Tensor

EPS = 1e-5

flags = runner.start(__doc__, tokens=4, hidden=512, layers=2, heads=32, kv_heads=8, vocabulary=1024, steps=8)
runner.require_multiple("kv-heads", flags.kv_heads, dist.get_world_size())
runner.require_multiple("heads", flags.heads, flags.kv_heads)
runner.require_multiple("hidden", flags.hidden, 2 * flags.heads)
HEAD = flags.hidden // flags.heads


def add_and_norm(form: str, x: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
    """`residual` gains the sum of `x` over the ranks, and the result is its norm."""
    if form == "tutti":
        return tutti.torch.all_reduce_rms_norm(x, residual, weight, eps=EPS)
    if form == "plain":
        dist.all_reduce(x, group=flags.plain_group)
    return F.rms_norm(residual.add_(x), weight.shape, weight, EPS)


def random_matrix(rows: int, columns: int) -> Tensor:
    return torch.randn(rows, columns) / columns**0.5


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Layer:
    """One rank's share of the heads and of the MLP's width."""

    def __init__(self, rank: int, size: int, dtype: torch.dtype) -> None:
        def share(rows: int, columns: int, axis: int) -> Tensor:
            return random_matrix(rows, columns).chunk(size, axis)[rank].to(dtype).contiguous()

        hidden, width, kv = flags.hidden, flags.hidden * 7 // 2, flags.kv_heads * HEAD
        self.heads = [flags.heads // size, flags.kv_heads // size, flags.kv_heads // size]
        self.qkv = torch.cat([share(rows, hidden, 0) for rows in (hidden, kv, kv)])
        self.out = share(hidden, hidden, 1)
        self.gate_up = torch.cat([share(width, hidden, 0), share(width, hidden, 0)])
        self.down = share(hidden, width, 1)
        self.mlp_norm, self.next_norm = ((torch.rand(hidden) + 0.5).to(dtype) for _ in range(2))
        self.keys, self.values = (
            torch.zeros(flags.tokens, self.heads[1], flags.steps, HEAD, dtype=dtype) for _ in range(2)
        )

    def attend(self, x: Tensor, position: Tensor, cos: Tensor, sin: Tensor, mask: Tensor) -> Tensor:
        q, k, v = F.linear(x, self.qkv).view(len(x), -1, 1, HEAD).split(self.heads, 1)
        self.keys.index_copy_(2, position, rotate(k, cos, sin))
        self.values.index_copy_(2, position, v)
        q = rotate(q, cos, sin).reshape(len(x), self.heads[1], -1, HEAD)  # the queries that share a key, as its rows
        return F.linear(F.scaled_dot_product_attention(q, self.keys, self.values, mask).flatten(1), self.out)

    def mlp(self, x: Tensor) -> Tensor:
        gate, up = F.linear(x, self.gate_up).chunk(2, -1)
        return F.linear(F.silu(gate) * up, self.down)


class Llama:
    """It decodes one token for each of `--tokens` sequences. Every rank draws the same weights, and keeps its share."""

    def __init__(self, form: str, rank: int, size: int, dtype: torch.dtype) -> None:
        torch.manual_seed(0)
        self.form = form
        self.embedding = torch.randn(flags.vocabulary, flags.hidden).to(dtype)
        self.first_norm = (torch.rand(flags.hidden) + 0.5).to(dtype)
        self.layers = [Layer(rank, size, dtype) for _ in range(flags.layers)]
        self.head = random_matrix(flags.vocabulary, flags.hidden).to(dtype)
        self.places = torch.arange(flags.steps)[None]
        angles = self.places.T * 500_000.0 ** -(torch.arange(0, HEAD, 2) / HEAD)
        self.cos, self.sin = angles.cos().to(dtype), angles.sin().to(dtype)

    def logits(self, tokens: Tensor, position: Tensor) -> Tensor:
        cos, sin, mask = self.cos[position], self.sin[position], self.places <= position
        residual = self.embedding[tokens]
        x = F.rms_norm(residual, self.first_norm.shape, self.first_norm, EPS)
        for layer in self.layers:
            x = add_and_norm(self.form, layer.attend(x, position, cos, sin, mask), residual, layer.mlp_norm)
            x = add_and_norm(self.form, layer.mlp(x), residual, layer.next_norm)
        return F.linear(x, self.head)


def build(form: str, dtype: torch.dtype) -> runner.Step:
    """A step gives the logits, and the tokens and position that they follow. It then moves on to the likeliest tokens."""
    logits_of = runner.compiled(Llama(form, dist.get_rank(), dist.get_world_size(), dtype).logits, flags)
    tokens, position = torch.arange(flags.tokens) % flags.vocabulary, torch.zeros(1, dtype=torch.int64)

    def step() -> Sequence[Tensor]:
        outputs = logits_of(tokens, position), tokens.clone(), position.clone()
        torch.argmax(outputs[0], 1, out=tokens)
        position.add_(1).remainder_(flags.steps)
        return outputs

    return runner.captured(step, [tokens, position], flags)


def check(form: str) -> None:
    step, whole, pairs = build(form, torch.float32), Llama("alone", 0, 1, torch.float32), []
    for _ in range(flags.steps):
        logits, tokens, position = step()
        pairs.append((logits.clone(), whole.logits(tokens, position)))
    runner.compare(f"{form}, logits of {flags.steps} steps", pairs)


with torch.no_grad():
    runner.run(flags, check, build)
