"""Memory that peers can map, and its registration with a communicator."""

from __future__ import annotations

import weakref
from contextlib import suppress
from typing import TYPE_CHECKING

from . import _native
from ._arrays import Array
from ._channels import Memory
from ._errors import ArgumentError, Error

if TYPE_CHECKING:
    from typing_extensions import Self


class Allocation(Memory):
    """It is freed once it and its arrays are collected."""

    def __init__(self, nbytes: int, gpu: int, in_pool: bool) -> None:
        owner, self._address = _native.allocate(nbytes, gpu, in_pool)
        super().__init__(owner, 0, nbytes, gpu >= 0)

    @property
    def address(self) -> int:
        return self._address


def allocate(nbytes: int, *, gpu: int | None = None) -> Memory:
    """Memory that peers can map once it is registered: on that GPU, or else on the host."""
    if gpu is not None and gpu < 0:
        raise ArgumentError(f"allocate: gpu is {gpu}; it must be a GPU's number, or None for the host")
    return Allocation(nbytes, -1 if gpu is None else gpu, False)


def _deregister(pair: object, region: int, on_gpu: bool, loan: object) -> None:
    with suppress(Error):  # a communicator that is closed has done so
        _native.deregister(pair, region, on_gpu)


class Registration:
    """It keeps its array alive, and ends with close(), with its `with` block, or when it is collected.

    `shared` is False if peers cannot map the memory. Calls on it are then staged as before.
    """

    def __init__(self, pair: object, x: Array) -> None:
        """Use Communicator.register()."""
        region, on_gpu, loan = _native.register(pair, x)
        self.shared = region != 0
        self._end = weakref.finalize(self, _deregister, pair, region, on_gpu, loan)
        self._end.atexit = False

    def close(self) -> None:
        self._end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()
