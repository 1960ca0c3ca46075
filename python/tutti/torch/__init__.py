"""Tutti as a back end of torch.distributed, for CPU and CUDA tensors.

>>> import tutti.torch
>>> torch.distributed.init_process_group("tutti")
"""

from __future__ import annotations

import torch
import torch.distributed as dist

from .._communicator import Communicator
from .._errors import ArgumentError
from ._collectives import Collectives
from ._pool import empty, memory_pool
from ._registration import register

__all__ = ["communicator", "empty", "memory_pool", "register"]


def communicator(group: dist.ProcessGroup | str | None = None, device: torch.device | str = "cpu") -> Communicator:
    """The communicator that serves a process group's tensors on that device. The group, which may be given by name, owns it.

    The first use of a GPU in a group is collective, here or in any other call.
    """
    c10d, device = dist.distributed_c10d, torch.device(device)
    found = c10d._resolve_process_group(group) if isinstance(group, str) else group or c10d._get_default_group()
    backend = found._get_backend(device)
    backend = getattr(backend, "wrapped_pg", backend)  # as with TORCH_DISTRIBUTED_DEBUG=DETAIL
    if not isinstance(backend, Collectives):
        raise ArgumentError(f"the process group's back end for {device.type} is {backend.name()}, and not tutti")
    return backend.queue_on(device).comm


register()
