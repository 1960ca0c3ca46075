"""Sends and receives of CPU tensors. As with Gloo, each moves whatever the others wait for, and they match by tag.

Each direction between two ranks has a communicator and a thread, from its first message on. A message is a header, with
its tag and size, and then its bytes.
"""

from __future__ import annotations

import re
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy
import torch

from .. import _native
from .._arrays import Span
from .._communicator import Communicator
from .._errors import AbortedError, Error, MismatchError
from ._call import blank, copy_all, is_plain, plain
from ._queues import revoke
from ._rendezvous import ABORTED, Rendezvous
from ._work import PendingWork, Work, Worker


def _bytes_of(tensor: torch.Tensor) -> Any:
    return Span((tensor.data_ptr(), tensor.nbytes, _native.uint8, -1))


class _Link:
    """One end of a direction. The sender is rank 0 of its communicator."""

    def __init__(self, rendezvous: Rendezvous, sender: int, receiver: int) -> None:
        self._rendezvous, self._ranks = rendezvous, (sender, receiver)
        self._comm: Communicator | None = None
        self._failure: Exception | None = None
        self.worker = Worker(f"tutti-messages-{sender}-{receiver}")

    def use(self, job: Callable[[Communicator], None]) -> Exception | None:
        """On its thread. Gives the failure, which lasts."""
        try:
            if not self._failure:
                self._comm = self._comm or self._rendezvous.join_two(*self._ranks, "cpu")
                self._rendezvous.check()
                job(self._comm)
        except Error as error:
            cause = re.sub(r"\brank ([01])\b", self._name_in_group, str(error)) if self._comm else str(error)
            self._failure = type(error)(cause)
        except Exception as error:  # noqa: BLE001
            self._failure = error
        return self._failure

    def _name_in_group(self, match: re.Match[str]) -> str:
        return f"rank {self._ranks[int(match[1])]}"

    def revoke(self) -> None:
        if self._comm:
            revoke(self._comm)

    def close(self) -> None:
        self.worker.stop()
        if self._comm:
            with suppress(Error):  # its Work has had that
                self._comm.close()


class _Inbox:
    """Matches one peer's messages with their receives, by tag and then in order."""

    def __init__(self, peer: int) -> None:
        self._peer = peer
        self._lock = threading.Lock()
        self._receives: defaultdict[int, deque[PendingWork]] = defaultdict(deque)
        self._early: defaultdict[int, deque[torch.Tensor]] = defaultdict(deque)

    @staticmethod
    def _take(table: dict[int, deque[Any]], tag: int) -> Any:
        if tag not in table:
            return None
        first = table[tag].popleft()
        if not table[tag]:
            del table[tag]
        return first

    def _fill(self, work: PendingWork, data: torch.Tensor) -> None:
        (tensor,) = work.results
        if data.nbytes != tensor.nbytes:
            cause = f"rank {self._peer} sent {data.nbytes} bytes, but the tensor that receives them has {tensor.nbytes}"
            work.end(error=MismatchError(cause))
        else:
            work.end(lambda: copy_all([(tensor, data.view(tensor.dtype))]) if data.nbytes else None)

    def expect(self, work: PendingWork, tag: int) -> None:
        with self._lock:
            data = self._take(self._early, tag)
            if data is None:
                self._receives[tag].append(work)
                return
        self._fill(work, data)

    def deliver(self, data: torch.Tensor, tag: int) -> None:
        with self._lock:
            work = self._take(self._receives, tag)
            if work is None:
                self._early[tag].append(data)
                return
        self._fill(work, data)

    def is_waiting(self) -> bool:
        return bool(self._receives)

    def receive(self, comm: Communicator) -> None:
        """Takes messages for as long as a receive is waiting."""
        header = numpy.empty(2, numpy.int64)
        while self.is_waiting():
            tag, nbytes = comm.recv(header, 0).tolist()
            with self._lock:
                waiting = self._receives.get(tag)
                tensor = waiting[0].results[0] if waiting else None
            if tensor is not None and tensor.nbytes == nbytes and is_plain(tensor):
                comm.recv(_bytes_of(tensor), 0)
                with self._lock:
                    work = self._take(self._receives, tag)
                work.end()
            else:
                data = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
                comm.recv(_bytes_of(data), 0)
                self.deliver(data, tag)

    def fail(self, error: Exception | None) -> None:
        if error:
            with self._lock:
                works = [work for waiting in self._receives.values() for work in waiting]
                self._receives.clear()
            for work in works:
                work.end(error=error)


class Messages:
    def __init__(self, rendezvous: Rendezvous) -> None:
        self._rendezvous, self._rank = rendezvous, rendezvous.rank
        self._lock = threading.Lock()
        self._links: dict[tuple[int, int], _Link] = {}
        self._inboxes: dict[int, _Inbox] = {}

    def _link(self, sender: int, receiver: int) -> _Link:
        with self._lock:
            self._rendezvous.check()
            if (sender, receiver) not in self._links:
                self._links[sender, receiver] = _Link(self._rendezvous, sender, receiver)
            return self._links[sender, receiver]

    def _inbox(self, peer: int) -> _Inbox:
        return self._inboxes.get(peer) or self._inboxes.setdefault(peer, _Inbox(peer))

    def send(self, tensor: torch.Tensor, peer: int, tag: int) -> Work:
        if peer == self._rank:
            self._inbox(peer).deliver(blank(tensor).copy_(tensor.detach()).view(-1).view(torch.uint8), tag)
            return Work([tensor])
        link, work, source = self._link(self._rank, peer), PendingWork([tensor]), plain(tensor)

        def send(comm: Communicator) -> None:
            comm.send(numpy.array([tag, source.nbytes], numpy.int64), 1)
            comm.send(_bytes_of(source), 1)

        link.worker.submit(lambda: work.end(error=link.use(send)))
        return work

    def recv(self, tensor: torch.Tensor, peer: int, tag: int) -> Work:
        inbox, work = self._inbox(peer), PendingWork([tensor])
        link = None if peer == self._rank else self._link(peer, self._rank)
        inbox.expect(work, tag)
        if link:
            link.worker.submit(lambda: inbox.fail(link.use(inbox.receive)))
        return work

    def close(self) -> None:
        """Waits for the sends, unless the group is aborted, and gives up the receives."""
        links = dict(self._links)
        for (sender, _), link in links.items():
            if sender == self._rank:
                if self._rendezvous.aborted:
                    link.revoke()
                link.worker.stop()
        self._rendezvous.aborted = True
        for (sender, _), link in links.items():
            if sender != self._rank and self._inbox(sender).is_waiting():
                link.revoke()
        for link in links.values():
            link.close()
        self._inbox(self._rank).fail(AbortedError(ABORTED))
