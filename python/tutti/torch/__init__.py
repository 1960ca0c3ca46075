"""Tutti as a back end of torch.distributed, for CPU and CUDA tensors.

>>> import tutti.torch
>>> torch.distributed.init_process_group("tutti")
"""

from __future__ import annotations

import torch
import torch.distributed as dist

from .._communicator import Communicator
from ._group import find_queue
from ._layers import Dispatched, all_reduce_rms_norm, combine, dispatch
from ._pool import empty, memory_pool
from ._registration import register

__all__ = [
    "Dispatched",
    "all_reduce_rms_norm",
    "combine",
    "communicator",
    "dispatch",
    "empty",
    "memory_pool",
    "register",
]


def communicator(group: dist.ProcessGroup | str | None = None, device: torch.device | str = "cpu") -> Communicator:
    """The communicator that serves a process group's tensors on that device. The group, which may be given by name, owns it.

    The first use of a GPU in a group is collective, here or in any other call.
    """
    return find_queue(group, torch.device(device)).comm


register()
