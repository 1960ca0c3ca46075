"""torch.ops.tutti. As in PyTorch's functional collectives, an operator takes a process group's name.

Dispatch and combine keep nothing from one call to the next. So a backward pass, a recomputation or a graph's replay
may come after any number of other calls.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._library.effects import EffectType

from .._errors import ArgumentError, UsageError
from .._moe import MoE
from .._shapes import check_shape, parse_float_type
from ._group import find_queue
from ._queues import Queue

_library = torch.library.Library("tutti", "DEF")


def _define(schema: str, kernel: Any, fake: Any) -> Any:
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tutti::{name}", fake, lib=_library)
    return getattr(torch.ops.tutti, name).default


# ---- All-reduce with RMSNorm ----


def _norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    group: str,
    weight_bias: float = 0,
    quantized: Tensor | None = None,
    scale: Tensor | None = None,
    token_scales: Tensor | None = None,
) -> None:
    queue = find_queue(group, x.device)
    outputs = {"quantized": quantized, "token_scales": token_scales}
    torch.autograd.graph.increment_version([each for each in (x, residual, *outputs.values()) if each is not None])
    with queue.lock:
        queue.comm.all_reduce_rms_norm(x, residual, weight, eps=eps, weight_bias=weight_bias, scale=scale, **outputs)


def _norm_without_gradient(x: Tensor, residual: Tensor | None, weight: Tensor, *rest: object) -> None:
    """Autograd would otherwise pass over the call, and give wrong gradients."""
    if torch.is_grad_enabled():
        for name, tensor in (("x", x), ("residual", residual), ("weight", weight)):
            if tensor is not None and tensor.requires_grad:
                raise ArgumentError(f"all_reduce_rms_norm has no gradient, but {name} requires one: use no_grad()")
    with torch._C._AutoDispatchBelowAutograd():
        all_reduce_rms_norm(x, residual, weight, *rest)


all_reduce_rms_norm = _define(
    "all_reduce_rms_norm(Tensor(a!) x, Tensor(b!)? residual, Tensor weight, float eps, str group, float weight_bias=0.0, "
    "Tensor(c!)? quantized=None, Tensor? scale=None, Tensor(d!)? token_scales=None) -> ()",
    _norm,
    lambda *arguments: None,
)
_library.impl("all_reduce_rms_norm", _norm_without_gradient, "Autograd")


# ---- Mixture of experts ----


def _find_exchange(queue: Queue, like: Tensor, ranks: int, **options: Any) -> MoE:
    """All layers of one shape share it. The first call of that shape makes it."""
    if ranks != queue.comm.size:
        raise ArgumentError(f"the call is shaped for {ranks} ranks, but the group has {queue.comm.size}")
    key = tuple(options.values())
    if key not in queue.exchanges:
        if like.is_cuda and torch.cuda.is_current_stream_capturing():
            raise UsageError("the first dispatch or combine of a shape allocates: run the step once before a capture")
        queue.exchanges[key] = queue.comm.moe(**options, slots=1)
    return queue.exchanges[key]


def _fake_dispatch(
    x: Tensor, expert_ids: Tensor, weights: Tensor | None, experts: int, max_tokens: int, ranks: int, group: str
) -> tuple[Tensor, Tensor, Tensor]:
    _, hidden = check_shape("dispatch", "x", x, (None, None))
    _, top_k = check_shape("dispatch", "expert_ids", expert_ids, (None, None))
    if max_tokens < 1:
        raise ArgumentError(f"dispatch: max_tokens is {max_tokens}, but it must be at least 1")
    choices = ranks, max_tokens, top_k
    tokens = x.new_empty(ranks, max_tokens, hidden)
    return tokens, x.new_empty(choices, dtype=torch.int32), x.new_empty(choices, dtype=torch.float32)


def _dispatch(
    x: Tensor, expert_ids: Tensor, weights: Tensor | None, experts: int, max_tokens: int, ranks: int, group: str
) -> tuple[Tensor, Tensor, Tensor]:
    tokens, got_ids, got_weights = _fake_dispatch(x, expert_ids, weights, experts, max_tokens, ranks, group)
    queue = find_queue(group, x.device)
    shape = {"experts": experts, "top_k": expert_ids.shape[1], "max_tokens": max_tokens}
    with queue.lock:
        # It never combines, so its rows of results are as short as can be.
        moe = _find_exchange(queue, x, ranks, **shape, hidden=1, dtype="float32", row_bytes=x.shape[1] * x.itemsize)
        queue.follow_readers()
        got = moe.dispatch(x.contiguous(), expert_ids.contiguous(), None if weights is None else weights.contiguous())
        # What an empty row holds could be NaN, which would reach the experts' gradients even with a weight of 0.
        torch.where((got.expert_ids >= 0).any(2, keepdim=True), got.tokens, x.new_zeros(()), out=tokens)
        return tokens, got_ids.copy_(got.expert_ids), got_weights.copy_(got.weights)


def _fake_combine(results: Tensor, expert_ids: Tensor, experts: int, group: str) -> Tensor:
    _, _, hidden = check_shape("combine", "results", results, (None, None, None))
    tokens, _ = check_shape("combine", "expert_ids", expert_ids, (None, None))
    parse_float_type("combine", "the type of results", results.dtype)
    return results.new_empty(tokens, hidden)


def _combine(results: Tensor, expert_ids: Tensor, experts: int, group: str) -> Tensor:
    y = _fake_combine(results, expert_ids, experts, group)
    queue, routing = find_queue(group, results.device), expert_ids.contiguous()
    ranks, max_tokens, hidden = results.shape
    shape = {"experts": experts, "top_k": routing.shape[1], "max_tokens": max_tokens, "hidden": hidden}
    with queue.lock:
        # A dispatch gives the exchange its routing. The ids stand in for the tokens.
        moe = _find_exchange(queue, y, ranks, **shape, dtype=y.dtype, row_bytes=routing.shape[1] * routing.itemsize)
        return moe.combine(moe.dispatch(routing, routing), results.contiguous(), y)


moe_dispatch = _define(
    "moe_dispatch(Tensor x, Tensor expert_ids, Tensor? weights, int experts, SymInt max_tokens, SymInt ranks, str group)"
    " -> (Tensor, Tensor, Tensor)",
    _dispatch,
    _fake_dispatch,
)
moe_combine = _define(
    "moe_combine(Tensor results, Tensor expert_ids, int experts, str group) -> Tensor", _combine, _fake_combine
)


def _save_dispatch(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _, expert_ids, weights, ctx.experts, _, _, ctx.group = inputs
    ctx.save_for_backward(expert_ids, output[1])
    if weights is None or not weights.requires_grad:
        ctx.mark_non_differentiable(output[2])


def _dispatch_backward(ctx: Any, of_tokens: Tensor, of_ids: object, of_weights: Tensor) -> tuple[Tensor | None, ...]:
    expert_ids, got_ids = ctx.saved_tensors
    to_x = to_weights = None
    if ctx.needs_input_grad[0]:
        to_x = moe_combine(of_tokens, expert_ids, ctx.experts, ctx.group)
    if ctx.needs_input_grad[2]:
        to_weights = moe_combine(of_weights.where(got_ids >= 0, 0), expert_ids, ctx.experts, ctx.group)
    return to_x, None, to_weights, None, None, None, None


def _save_combine(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    results, expert_ids, ctx.experts, ctx.group = inputs
    ctx.ranks, ctx.max_tokens, _ = results.shape
    ctx.save_for_backward(expert_ids)


def _combine_backward(ctx: Any, of_y: Tensor) -> tuple[Tensor | None, ...]:
    (expert_ids,) = ctx.saved_tensors
    return moe_dispatch(of_y, expert_ids, None, ctx.experts, ctx.max_tokens, ctx.ranks, ctx.group)[0], None, None, None


for _operator, _save, _backward in (
    (moe_dispatch, _save_dispatch, _dispatch_backward),
    (moe_combine, _save_combine, _combine_backward),
):
    torch.library.register_autograd(_operator, _backward, setup_context=_save, lib=_library)
    # Ranks with other numbers of tokens compile other graphs, and none may drop, repeat or reorder a call.
    _library._register_effectful_op(_operator.name(), EffectType.ORDERED)
