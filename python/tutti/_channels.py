"""Symmetric buffers, and the channels through which a program's own kernels use them."""

from __future__ import annotations

import ctypes
import os
from typing import Any, Literal

from . import _native
from ._errors import ArgumentError
from ._groups import fails_group

Kind = Literal["memory", "port", "switch"]

_KINDS = {"memory": 1, "port": 2, "switch": 4}


def include_path() -> str:
    """The folder of tutti_device.h and the other headers, for a compiler's -I."""
    return os.path.join(os.path.dirname(__file__), "include")


class Memory:
    """Bytes that `torch.as_tensor` takes without a copy, as do `cupy.asarray` on a GPU and `numpy.asarray` on the host."""

    def __init__(self, owner: object, rank: int, nbytes: int, on_gpu: bool) -> None:
        self._owner, self._rank, self._nbytes, self._on_gpu = owner, rank, nbytes, on_gpu

    @property
    def address(self) -> int:
        return _native.symmetric_data(self._owner, self._rank)

    @property
    def nbytes(self) -> int:
        return self._nbytes

    def _interface(self) -> dict[str, Any]:
        return {"version": 3, "typestr": "|u1", "shape": (self._nbytes,), "data": (self.address, False)}

    @property
    def __array_interface__(self) -> dict[str, Any]:
        if self._on_gpu:
            raise ArgumentError("the buffer is in a GPU's memory; take it with CuPy or PyTorch, or ask for host=True")
        return self._interface()

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if not self._on_gpu:
            raise AttributeError("the buffer is in host memory")
        return self._interface()

    def _host_array(self) -> Any:
        if self._on_gpu:
            raise AttributeError("the buffer is in a GPU's memory, and has __cuda_array_interface__ instead of DLPack")
        import numpy

        return numpy.asarray(self)

    @property
    def __dlpack__(self) -> Any:
        return self._host_array().__dlpack__

    @property
    def __dlpack_device__(self) -> Any:
        return self._host_array().__dlpack_device__

    def __reduce__(self) -> str:
        raise TypeError("memory that peers can map cannot be copied or pickled")


class Channels:
    """A tutti_channels for a kernel. ctypes takes it as it is, CuPy takes `argument`, and `bytes()` gives the struct."""

    def __init__(self, owner: object, struct: bytes) -> None:
        self._owner, self._struct = owner, struct
        words = [("words", ctypes.c_uint64 * (len(struct) // 8))]
        self._as_parameter_ = type("tutti_channels", (ctypes.Structure,), {"_fields_": words}).from_buffer_copy(struct)  # type: ignore[attr-defined]

    def __bytes__(self) -> bytes:
        return self._struct

    @property
    def argument(self) -> Any:
        """A NumPy array of one struct, which CuPy passes by value."""
        import numpy

        return numpy.frombuffer(self._struct, [("words", numpy.uint64, len(self._struct) // 8)]).copy()


class SymmetricBuffer(Memory):
    """This rank's copy of a buffer that every rank has. It is freed once it, its channels and its arrays are collected.

    Keep one of them until the kernels that use it have finished.
    """

    def __init__(self, pair: object, nbytes: int, on_gpu: bool) -> None:
        """Use Communicator.symmetric()."""
        rank, self._size, _ = _native.describe(pair)
        super().__init__(_native.create_symmetric(pair, on_gpu, nbytes), rank, nbytes, on_gpu)
        self._pair = pair

    def of_rank(self, rank: int) -> Memory | None:
        """That rank's copy, as this rank addresses it; or None if it is in another domain."""
        if not 0 <= rank < self._size:
            raise ArgumentError(f"of_rank: rank is {rank}, but the ranks are 0 to {self._size - 1}")
        memory = Memory(self._owner, rank, self._nbytes, self._on_gpu)
        return memory if memory.address else None

    @fails_group
    def channels(self, *kinds: Kind, count: int = 1) -> Channels:
        """Collective. Opens `count` channels to every rank, of each of these kinds; by default, memory channels."""
        for kind in kinds:
            if kind not in _KINDS:
                raise ArgumentError(f"channels: {kind!r} is no kind; they are 'memory', 'port' and 'switch'")
        bits = sum(_KINDS[kind] for kind in set(kinds or ["memory"]))
        return Channels(self._owner, _native.open_channels(self._pair, self._owner, bits, count))
