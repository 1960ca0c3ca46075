"""Making a process group's communicators, by way of its store."""

from __future__ import annotations

import hashlib
from contextlib import suppress

import torch.distributed as dist

from .._communicator import Communicator, create_id
from .._errors import AbortedError, Error, PeerError, PeerTimeoutError
from ._work import poll

ABORTED = "the process group was aborted or destroyed"


class Rendezvous:
    """It polls, because a thread that waits in a store keeps all others out of it, and nothing can stop that wait."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        self._store, self._prefix, self._timeout = store, "tutti", timeout
        self.rank, self.size = rank, size
        self.aborted = False
        self._host: Communicator | None = None
        id = self._share_id("cpu", 0)
        self.host = self._host = Communicator(id, rank, size, device="cpu", timeout=timeout)
        # A group that is made after this one is destroyed may get the same keys.
        if rank == 0:
            self.withdraw("cpu")
        self.host.barrier()
        self._prefix = f"tutti/{hashlib.sha256(id).hexdigest()[:16]}"

    def check(self) -> None:
        if self.aborted:
            raise AbortedError(ABORTED)

    def _check_alive(self, ranks: list[int]) -> None:
        self.check()
        lost: list[int] = []
        with suppress(Error):  # it cannot tell
            lost = self._host.lost() if self._host else []
        for rank in set(ranks).intersection(lost):
            raise PeerError(f"rank {rank} of the process group is gone")

    def post(self, name: str, value: bytes = b"here") -> None:
        self._store.set(f"{self._prefix}/{name}/{self.rank}", value)

    def withdraw(self, name: str) -> None:
        self._store.delete_key(f"{self._prefix}/{name}/{self.rank}")

    def await_posts(self, name: str, ranks: list[int], seconds: float) -> None:
        missing = list(ranks)

        def all_are_here() -> bool:
            missing[:] = [rank for rank in missing if not self._store.check([f"{self._prefix}/{name}/{rank}"])]
            if missing:
                self._check_alive(missing)
            return not missing

        if not poll(all_are_here, seconds):
            who = ", ".join(f"rank {rank}" for rank in missing)
            raise PeerTimeoutError(f"waited {seconds:g} s for {who} of the process group, at '{name}'")

    def _share_id(self, name: str, maker: int) -> bytes:
        if self.rank == maker:
            id = create_id()
            self.post(name, id)
            return id
        self.await_posts(name, [maker], self._timeout)
        return bytes(self._store.get(f"{self._prefix}/{name}/{maker}"))

    def join_all(self, device: str) -> Communicator:
        self.check()
        return Communicator(self._share_id("gpu", 0), self.rank, self.size, device=device, timeout=self._timeout)

    def join_two(self, first: int, second: int, device: str) -> Communicator:
        """Of these two ranks, in that order. Each enters the library's init only once the other is on its way."""
        name = f"{device.partition(':')[0]} messages of rank {first} and rank {second}"
        if self.rank == second:
            self.post(name)
        else:
            self.await_posts(name, [second], self._timeout)
        id = self._share_id(name, first)
        in_log = f"messages, in which ranks 0 and 1 are the group's {first} and {second}"
        return Communicator(id, int(self.rank == second), 2, device=device, timeout=self._timeout, name=in_log)
