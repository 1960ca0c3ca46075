"""Tensors in memory that is registered with every process group, so that large calls on them skip staging."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from .. import _native
from .._errors import ArgumentError
from .._memory import Allocation


@functools.cache
def _allocator() -> Any:
    return torch.cuda.memory.CUDAPluggableAllocator(_native.__file__, "tutti_pool_allocate", "tutti_pool_free")


@functools.cache
def _pool_of(gpu: int) -> Any:
    with torch.cuda.device(gpu):
        return torch.cuda.MemPool(_allocator().allocator())


def memory_pool(gpu: int | None = None) -> AbstractContextManager[None]:
    """Inside this block, the thread's new tensors on that GPU, by default the current one, come from the pool."""
    gpu = torch.cuda.current_device() if gpu is None else gpu
    block: AbstractContextManager[None] = torch.cuda.use_mem_pool(_pool_of(gpu), gpu)
    return block


def empty(size: int | Sequence[int], *, dtype: torch.dtype = None, device: torch.device | str = "cpu") -> torch.Tensor:
    """Like torch.empty(), in the pool. On the CPU each tensor is mapped anew by all peers, so keep it for many calls."""
    device = torch.device(device)
    if device.type == "cuda":
        with memory_pool(device.index):
            return torch.empty(size, dtype=dtype, device=device)
    if device.type != "cpu":
        raise ArgumentError(f"empty: device is {device}; it must be the CPU or a CUDA GPU")
    like = torch.empty(size, dtype=dtype, device="meta")
    memory = Allocation(max(math.prod(like.shape), 1) * like.element_size(), -1, True)
    return torch.from_dlpack(memory).view(like.dtype)[: like.numel()].view(like.shape)
