"""Running calls on a communicator, at once or in the background."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress

import torch

from .. import _native
from .._communicator import Communicator
from .._errors import ArgumentError, Error
from ._call import Call, copy_all
from ._work import NO_LIMIT, GpuWork, PendingWork, Work, Worker

_CPU_STREAM = -1  # TUTTI_CPU_STREAM


def revoke(comm: Communicator) -> None:
    with suppress(Error):  # it is closed
        comm.revoke()


class CpuQueue:
    """The library's thread runs the calls, without the GIL. Whoever first sees that one is over ends its Work."""

    def __init__(self, comm: Communicator) -> None:
        self.comm, self.pair = comm, comm._pair
        self.pending: dict[int, _Enqueued] = {}  # by mark
        self.worker: Worker | None = None  # ends those that nobody waits for
        self._lock = threading.RLock()  # callbacks of futures make calls too

    def start(self, call: Call) -> Work:
        return self._enqueue(call, lambda: copy_all(call.copies) if call.copies else None)

    def run(self, call: Call) -> None:
        try:
            with self._lock:
                call.issue(0)
        except ArgumentError:
            raise  # it was refused, and has written nothing
        except Error:
            copy_all(call.copies)
            raise
        if call.copies:
            copy_all(call.copies)

    def barrier(self, is_async: bool) -> Work:
        """It ends after all earlier calls have, with their copies."""
        call, earlier = Call(self, []), list(self.pending.values())
        call.steps.append((_native.run_barrier, (self.pair, False)))

        def settle_earlier() -> None:
            for work in earlier:
                work.settle(NO_LIMIT)

        if is_async:
            return self._enqueue(call, settle_earlier)
        settle_earlier()
        self.run(call)
        return Work([])

    def _enqueue(self, call: Call, last_step: Callable[[], None]) -> Work:
        with self._lock:
            self.worker = self.worker or Worker("tutti-work")
            call.issue(_CPU_STREAM)
            mark = _native.get_mark(self.pair)
            work = self.pending[mark] = _Enqueued(self, mark, call, last_step)
            self.worker.submit(lambda: work.settle(NO_LIMIT))
        return work

    def drain(self) -> None:
        worker, self.worker = self.worker, None
        if worker:
            worker.stop()


class _Enqueued(PendingWork):
    def __init__(self, queue: CpuQueue, mark: int, call: Call, last_step: Callable[[], None]) -> None:
        super().__init__(call.results)
        self._queue, self._mark = queue, mark
        self._call: Call | None = call
        self._last_step: Callable[[], None] | None = last_step

    def settle(self, seconds: float) -> bool:
        if self.has_ended:
            return True
        error = None
        try:
            if not _native.await_mark(self._queue.pair, self._mark, seconds):
                return False
        except Error as failure:
            error = failure
        self.end(self._last_step, error)
        self._call = self._last_step = None
        self._queue.pending.pop(self._mark, None)
        return True

    def get_future(self) -> torch.futures.Future:
        # A callback may wait for a call of its own, which only the thread that it runs on would end.
        worker = self._queue.worker
        if worker and worker.is_current():
            self.settle(NO_LIMIT)
        return super().get_future()


class GpuQueue:
    """A call that blocks goes on the current stream, and any other on a side stream. The library orders them."""

    def __init__(self, comm: Communicator, device: torch.device) -> None:
        self.comm, self.pair = comm, comm._pair
        self.device = device
        # PyTorch deals its streams from two small pools, and programs mostly draw on the other.
        self._stream = torch.cuda.Stream(device, priority=-1)
        self._lock = threading.RLock()

    def run(self, call: Call) -> None:
        with self._lock:
            call.issue(torch._C._cuda_getCurrentRawStream(self.device.index))
        if call.copies:
            copy_all(call.copies)

    def start(self, call: Call) -> Work:
        with self._lock:
            stream = self._stream
            stream.wait_stream(torch.cuda.current_stream(self.device))
            call.issue(stream.cuda_stream)
            if call.copies:
                with torch.cuda.stream(stream):
                    copy_all(call.copies)
            for tensor in call.tensors:
                if tensor.is_cuda:
                    tensor.record_stream(stream)
            return GpuWork(call.results, stream)
