"""The class that each release of PyTorch wants a back end to be."""

from __future__ import annotations

import functools
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend

from .._errors import UnsupportedError
from ._collectives import Collectives

RELEASE = tuple(int(number) for number in torch.__version__.split(".")[:2])


class TuttiBackend(Collectives, Backend):  # type: ignore[misc]
    """From PyTorch 2.16. Earlier releases either take no Backend from Python, or hide its Work's is_completed()."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        Backend.__init__(self, rank, size)
        self._options = Backend.Options("tutti", timeout)
        self._join(store, rank, size, timeout)

    @property
    def options(self) -> Any:
        return self._options

    def split(self, store: dist.Store, ranks: list[int], opts: Any) -> TuttiBackend | None:
        if self._rank not in ranks:
            return None
        return TuttiBackend(store, ranks.index(self._rank), len(ranks), opts._timeout if opts else self._timeout)


class TuttiProcessGroup(Collectives, dist.ProcessGroup):  # type: ignore[misc]
    """Up to PyTorch 2.15: the whole process group, which is its own back end for each device."""

    _always_gives_work = True  # C++ callers take no None from it

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        dist.ProcessGroup.__init__(self, rank, size)
        self._name, self._description = "", "undefined"
        self._join(store, rank, size, timeout)

    @property
    def _device_types(self) -> list[torch.device]:
        """None while it is being made, or 2.15 would attach a flight recorder, which needs a Backend."""
        return [torch.device("cpu"), torch.device("cuda")] if self in dist.distributed_c10d._world.pg_map else []

    def _get_backend(self, device: torch.device) -> TuttiProcessGroup:
        return self

    def get_group_store(self) -> dist.Store:
        return self._store

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    # These two hide the short forms of their base class, which DDP and programs use.

    def allreduce(self, tensors: Any, opts: Any = None, *, op: Any = None) -> Any:
        if not isinstance(opts, dist.AllreduceOptions):
            op, opts = op if opts is None else opts, dist.AllreduceOptions()
            opts.reduceOp = dist.ReduceOp.SUM if op is None else op
        return Collectives.allreduce(self, tensors if isinstance(tensors, list) else [tensors], opts)

    def broadcast(self, tensors: Any, opts: Any = None, *, root: int = 0) -> Any:
        if not isinstance(opts, dist.BroadcastOptions):
            root, opts = root if opts is None else opts, dist.BroadcastOptions()
            opts.rootRank = root
        return Collectives.broadcast(self, tensors if isinstance(tensors, list) else [tensors], opts)

    _allgather_base = Collectives.all_gather_single
    _reduce_scatter_base = Collectives.reduce_scatter_single
    allgather_into_tensor_coalesced = Collectives.all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = Collectives.reduce_scatter_single_coalesced
    alltoall_base = Collectives.all_to_all_single
    recvAnysource = Collectives.recv_anysource
    _start_coalescing = Collectives.start_coalescing
    _end_coalescing = Collectives.end_coalescing


def _coalesce_batches() -> None:
    """Before 2.14, batch_isend_irecv() coalesces only for PyTorch's own class. On a GPU a batch would then deadlock."""
    original = dist.batch_isend_irecv

    @functools.wraps(original)
    def batch_isend_irecv(p2p_op_list: list[dist.P2POp]) -> Any:
        dist.distributed_c10d._check_p2p_op_list(p2p_op_list)
        group = p2p_op_list[0].group
        if not isinstance(group, TuttiProcessGroup):
            return original(p2p_op_list)
        group.start_coalescing()
        try:
            original(p2p_op_list)
        finally:
            work = group.end_coalescing()
        return [work]

    dist.batch_isend_irecv = dist.distributed_c10d.batch_isend_irecv = batch_isend_irecv


def register() -> None:
    """Importing tutti.torch does this. From 2.14, PyTorch does that itself when a program names the back end."""
    if RELEASE < (2, 11):
        raise UnsupportedError(f"tutti.torch needs PyTorch 2.11 or later, but this is {torch.__version__}")
    if "TUTTI" in dist.Backend._plugins:
        return
    creator = TuttiBackend if RELEASE >= (2, 16) else TuttiProcessGroup
    dist.Backend.register_backend("tutti", creator, devices=["cpu", "cuda"])
    if RELEASE < (2, 14):
        _coalesce_batches()
