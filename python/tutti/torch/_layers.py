"""The operators as a model calls them, with a process group. torch.compile traces through these."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._errors import UnsupportedError, UsageError
from .._shapes import check_shape
from . import _operators
from ._registration import RELEASE


def _or_default(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    group = dist.group.WORLD if group is None else group
    if group is None:
        raise UsageError('there is no default process group: call init_process_group("tutti") first')
    return group


def all_reduce_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    *,
    eps: float,
    group: dist.ProcessGroup | None = None,
    weight_bias: float = 0.0,
    quantized: Tensor | None = None,
    scale: Tensor | None = None,
    token_scales: Tensor | None = None,
) -> Tensor:
    """Communicator.all_reduce_rms_norm() over a process group: in place, and without a gradient. It returns `x`."""
    name = _or_default(group).group_name
    _operators.all_reduce_rms_norm(x, residual, weight, eps, name, weight_bias, quantized, scale, token_scales)
    return x


class Dispatched(NamedTuple):
    """What a rank has received, by source rank, in tensors of its own."""

    tokens: Tensor  # [size, max_tokens, hidden]; empty rows are zeros
    expert_ids: Tensor  # [size, max_tokens, top_k]; -1 where the row is empty or the expert is another rank's
    weights: Tensor  # likewise, and 0 there
    routing: Tensor  # the expert ids of this rank's own tokens
    experts: int
    group_name: str


def dispatch(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor | None = None,
    *,
    experts: int,
    max_tokens: int,
    group: dist.ProcessGroup | None = None,
) -> Dispatched:
    """Collective. Sends each row of `x` to the ranks that hold its experts. Gradients reach `x` and `weights`.

    `x` is [tokens, hidden], and the next two are [tokens, top_k]. An id of -1 skips a choice.
    """
    group = _or_default(group)
    if RELEASE < (2, 16) and torch.compiler.is_compiling() and x.numel() == 0:
        # Inductor would reorder this rank's calls, although they are marked as ordered.
        raise UnsupportedError(
            "dispatch: x has no tokens, which needs PyTorch 2.16 to compile; pass one with ids of -1"
        )
    routing = expert_ids.int() if expert_ids.dtype == torch.int64 else expert_ids
    weights = None if weights is None else weights.float()
    tokens, ids, weights = _operators.moe_dispatch(
        x, routing, weights, experts, max_tokens, group.size(), group.group_name
    )
    return Dispatched(tokens, ids, weights, routing, experts, group.group_name)


def combine(got: Dispatched, results: Tensor) -> Tensor:
    """Collective. Returns [tokens, hidden]: the sum of each token's rows of `results`, over the ranks that took it.

    `results` is [size, max_tokens, hidden], and gets a gradient.
    """
    check_shape("combine", "results", results, (*got.tokens.shape[:2], None))
    return _operators.moe_combine(results, got.routing, got.experts, got.group_name)
