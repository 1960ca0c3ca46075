"""What a process group owns: its communicators, its messages and its threads, from init to shutdown."""

from __future__ import annotations

import os
import sys
import warnings
import weakref
from datetime import timedelta

import torch
import torch.distributed as dist

from .. import _native
from .._errors import ArgumentError, UnsupportedError
from ._call import Call
from ._messages import Messages
from ._queues import CpuQueue, GpuQueue, revoke
from ._rendezvous import Rendezvous
from ._work import AllWork, Work, seconds_of


def _stop_at_exit(process: int, rendezvous: Rendezvous, cpu: CpuQueue, messages: Messages) -> None:
    """Our threads must not outlive the interpreter. A program that dies of an exception waits for no peer."""
    if os.getpid() != process:
        return
    if hasattr(sys, "last_value"):
        rendezvous.aborted = True
        if cpu.pending:
            revoke(cpu.comm)
    cpu.drain()
    messages.close()


def only(tensors: list[torch.Tensor]) -> torch.Tensor:
    if len(tensors) != 1:
        raise ArgumentError(f"the call takes one tensor for each rank, but was given {len(tensors)}")
    return tensors[0]


class Group:
    """The public names are those that PyTorch calls."""

    supports_coalescing = True
    supports_splitting = True

    def _join(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self._rank, self._size, self._timeout, self._store = rank, size, timeout, store
        self._rendezvous = Rendezvous(store, rank, size, timeout.total_seconds())
        self._cpu = CpuQueue(self._rendezvous.host)
        _native.join_pool(self._cpu.pair)
        self._messages = Messages(self._rendezvous)
        self._gpu: GpuQueue | None = None
        self._gpu_pairs: dict[int, GpuQueue] = {}  # by peer
        self._coalesced: list[Work] | None = None
        self._batch: list[Call] = []
        self._collectives = self._monitored = 0
        weakref.finalize(self, _stop_at_exit, os.getpid(), self._rendezvous, self._cpu, self._messages)

    def getBackendName(self) -> str:
        return "tutti"

    def _get_sequence_number_for_group(self) -> int:
        return self._collectives

    def _set_sequence_number_for_group(self) -> None:
        """Every rank starts at 0."""

    def set_timeout(self, timeout: timedelta) -> None:
        warnings.warn(f"Tutti keeps the timeout that the process group was made with, {self._timeout}", stacklevel=2)

    # ---- Queues ----

    def queue_on(self, device: torch.device) -> CpuQueue | GpuQueue:
        return self._cpu if device.type == "cpu" else self._gpu_queue(device)

    def _gpu_queue(self, device: torch.device) -> GpuQueue:
        if device.type != "cuda":
            raise ArgumentError(f"the tensor is on {device}; it must be on the CPU or a CUDA GPU")
        if not self._gpu:
            device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
            self._gpu = GpuQueue(self._rendezvous.join_all(str(device)), device)
            _native.join_pool(self._gpu.pair)
        return self._gpu

    def _gpu_queues(self) -> list[GpuQueue]:
        return [*([self._gpu] if self._gpu else []), *self._gpu_pairs.values()]

    def eager_connect_single_device(self, device: torch.device) -> None:
        self.queue_on(device)

    def perform_nocolor_split(self, device: torch.device) -> None:
        """A subgroup needs nothing from the ranks outside it."""

    def supports_tensor_alloc(self, device: object) -> bool:
        return False

    def _note(self, work: Work) -> Work:
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def start_coalescing(self, device: object = None) -> None:
        self._coalesced, self._batch = [], []

    def end_coalescing(self, device: object = None) -> Work:
        """Only messages on a GPU have waited for this, since only they must be launched together."""
        works, batch, self._coalesced, self._batch = self._coalesced or [], self._batch, None, []
        if batch:
            for call in batch[1:]:
                batch[0].absorb(call)
            works.append(batch[0].queue.start(batch[0]))
        return AllWork(works)

    # ---- Messages ----

    def _message(self, collective: int, tensors: list[torch.Tensor], peer: int, tag: int) -> Work:
        tensor, sends = only(tensors), collective == _native.send
        if not 0 <= peer < self._size:
            raise ArgumentError(f"the peer is {peer}, but the ranks are 0 to {self._size - 1}")
        if tensor.is_cpu:
            return self._note((self._messages.send if sends else self._messages.recv)(tensor, peer, tag))
        # Making the group's communicator would need all ranks, so a lone message before that gets one for the two.
        if tensor.is_cuda and not self._gpu and self._coalesced is None and peer not in (self._rank, *self._gpu_pairs):
            low, high = sorted((self._rank, peer))
            self._gpu_pairs[peer] = GpuQueue(self._rendezvous.join_two(low, high, str(tensor.device)), tensor.device)
        queue = self._gpu_pairs.get(peer) or self._gpu_queue(tensor.device)
        call = Call(queue, [tensor])
        x, out = (call.reads(tensor), ...) if sends else (..., call.writes(tensor))
        call.add(collective, x, out, root=peer if queue is self._gpu else int(peer > self._rank))
        if self._coalesced is None:
            return queue.start(call)
        self._batch.append(call)
        return Work([tensor])

    def send(self, tensors: list[torch.Tensor], dstRank: int, tag: int = 0) -> Work:
        return self._message(_native.send, tensors, dstRank, tag)

    def recv(self, tensors: list[torch.Tensor], srcRank: int, tag: int = 0) -> Work:
        return self._message(_native.recv, tensors, srcRank, tag)

    def recv_anysource(self, tensors: list[torch.Tensor], tag: int = 0) -> Work:
        raise UnsupportedError("Tutti cannot receive from any rank: give src")

    # ---- Barriers ----

    def barrier(self, opts: dist.BarrierOptions = None) -> Work:
        """Of the processes, and after the group's work on the GPU, so that all they have called for is done."""
        if self._gpu:
            torch.cuda.current_stream(self._gpu.device).synchronize()
            self._gpu.comm.synchronize()
        if opts is None or opts.asyncOp:
            return self._note(self._cpu.barrier(True))
        work = self._cpu.barrier(seconds_of(opts.timeout) > 0)
        work.wait(opts.timeout)
        return work

    def monitored_barrier(self, timeout: object = None, wait_all_ranks: bool = False) -> None:
        """Names all ranks that are late. From C++, `timeout` is a BarrierOptions."""
        limit = getattr(timeout, "timeout", timeout)
        seconds = (limit if isinstance(limit, timedelta) and limit >= timedelta(0) else self._timeout).total_seconds()
        self._monitored += 1
        name = f"monitored barrier {self._monitored}"
        self._rendezvous.post(name)
        self._rendezvous.await_posts(name, list(range(self._size)), seconds)
        self._cpu.barrier(False)  # all have read the posts
        self._rendezvous.withdraw(name)

    # ---- The end ----

    def shutdown(self) -> None:
        self._cpu.drain()
        self._messages.close()
        for queue in self._gpu_queues():
            queue.comm.close()
        self._cpu.comm.close()

    def abort(self) -> None:
        """Any thread. When it returns, no call on the CPU touches its tensors any more."""
        self._rendezvous.aborted = True
        comms = [self._cpu.comm, *(queue.comm for queue in self._gpu_queues())]
        for comm in comms:
            revoke(comm)
        self._cpu.drain()
        self._messages.close()
        for comm in comms:
            comm.abort()
