"""The forms of torch.distributed.Work, and the threads that complete them."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

from .._errors import PeerTimeoutError

NO_LIMIT = -1.0


def seconds_of(timeout: timedelta | None) -> float:
    """PyTorch's words for no limit are zero and negative times."""
    return timeout.total_seconds() if timeout and timeout > timedelta(0) else NO_LIMIT


def poll(is_ready: Callable[[], bool], seconds: float) -> bool:
    """Each sleep is a small part of the time so far."""
    start = time.monotonic()
    while not is_ready():
        waited = time.monotonic() - start
        if 0 <= seconds <= waited:
            return False
        time.sleep(min(waited / 8, 0.05))
    return True


class Worker:
    """A thread that runs jobs in order. They must not raise."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self.submit = self._jobs.put
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        for job in iter(self._jobs.get, None):
            job()
            del job  # and its tensors

    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def stop(self) -> None:
        """After the jobs that it has."""
        self._jobs.put(None)
        if not self.is_current():
            self._thread.join()


class Work(dist.Work):  # type: ignore[misc]
    """A call that has ended, or that is on the stream from which it was made."""

    error: Exception | None = None

    def __init__(self, results: list[torch.Tensor]) -> None:
        dist.Work.__init__(self)
        self.results = results

    def settle(self, seconds: float) -> bool:
        """Waits that long for it to end, in success or not."""
        return True

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = seconds_of(timeout)
        if not self.settle(seconds):
            raise PeerTimeoutError(f"the call has not ended within the {seconds:g} s that wait() was given")
        if self.error:
            raise self.error
        return True

    def is_completed(self) -> bool:
        return self.settle(0)

    def is_success(self) -> bool:
        return self.error is None

    def exception(self) -> Exception | None:
        return self.error

    def result(self) -> list[torch.Tensor]:
        return self.results

    def get_future(self) -> torch.futures.Future:
        future = torch.futures.Future(devices=list({tensor.device for tensor in self.results if tensor.is_cuda}))
        future.set_result(self.results)
        return future


class GpuWork(Work):
    """A call on a side stream. To wait for it is to make the current stream wait."""

    def __init__(self, results: list[torch.Tensor], stream: torch.cuda.Stream) -> None:
        super().__init__(results)
        self._stream = stream
        self._event = stream.record_event()

    def settle(self, seconds: float) -> bool:
        return seconds == NO_LIMIT or poll(self._event.query, seconds)

    def synchronize(self) -> None:
        torch.cuda.current_stream(self._stream.device).wait_event(self._event)

    block_current_stream = synchronize

    def wait(self, timeout: timedelta | None = None) -> bool:
        self.synchronize()
        return super().wait(timeout)

    def get_future(self) -> torch.futures.Future:
        with torch.cuda.stream(self._stream):
            return super().get_future()


class PendingWork(Work):
    """A call on the CPU that another thread ends."""

    def __init__(self, results: list[torch.Tensor]) -> None:
        super().__init__(results)
        self._lock = threading.Lock()
        self._running = threading.Lock()  # lighter than an Event
        self._running.acquire()
        self.has_ended = False
        self._promise: torch.futures.Future | None = None

    def end(self, last_step: Callable[[], object] | None = None, error: Exception | None = None) -> None:
        """Only the first caller counts, and the others wait until its last step is over."""
        with self._lock:
            if self.has_ended:
                return
            try:
                if last_step:
                    last_step()
            except Exception as failure:  # noqa: BLE001
                error = error or failure
            self.error, self.has_ended = error, True
            self._running.release()
        if self._promise is not None:
            self._fulfil(self._promise)

    def _fulfil(self, promise: torch.futures.Future) -> None:
        if self.error:
            promise.set_exception(self.error)
        else:
            promise.set_result(self.results)

    def settle(self, seconds: float) -> bool:
        if not self.has_ended and self._running.acquire(timeout=seconds):
            self._running.release()
        return self.has_ended

    def get_future(self) -> torch.futures.Future:
        with self._lock:
            promise = torch.futures.Future() if self._promise is None or self.has_ended else self._promise
            if self.has_ended:
                self._fulfil(promise)
            else:
                self._promise = promise
        # C++ callers such as DDP take the exception of set_exception() for a result, but not one that a callback raises.
        return promise.then(lambda ended: ended.wait())


class AllWork(Work):
    """The calls between start_coalescing() and end_coalescing()."""

    def __init__(self, parts: list[Work]) -> None:
        super().__init__([tensor for part in parts for tensor in part.results])
        self._parts = parts

    def settle(self, seconds: float) -> bool:
        end = time.monotonic() + seconds
        return all(part.settle(seconds if seconds <= 0 else max(end - time.monotonic(), 0)) for part in self._parts)

    def exception(self) -> Exception | None:
        return next((part.error for part in self._parts if part.error), None)

    def is_success(self) -> bool:
        return self.exception() is None

    def wait(self, timeout: timedelta | None = None) -> bool:
        return super().wait(timeout) and all(part.wait() for part in self._parts)

    def get_future(self) -> torch.futures.Future:
        if len(self._parts) == 1:
            return self._parts[0].get_future()
        if any(tensor.is_cuda for tensor in self.results):
            self.wait()
            return super().get_future()
        futures = [part.get_future() for part in self._parts]
        return torch.futures.collect_all(futures).then(lambda _: [tensor for each in futures for tensor in each.wait()])
