"""The libraries that the benchmark sets beside Tutti."""

from __future__ import annotations

import ctypes
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy

from . import Communicator

_NCCL_FLOAT32, _NCCL_SUM = 7, 0


class Library(NamedTuple):
    name: str
    version: str
    bind: Callable[[Any, Any], Callable[[], object]]  # makes a call that sums all ranks' first array into the second
    close: Callable[[], object] = lambda: None
    notes: tuple[str, ...] = ()


class Unavailable(Exception):
    """There is nothing to compare with, and the message says why."""


def mpi(comm: Communicator) -> Library:
    if not importlib.util.find_spec("mpi4py"):
        raise Unavailable("mpi4py is not installed")
    if os.environ.get("OMPI_COMM_WORLD_SIZE") != str(comm.size):
        raise Unavailable(f"mpi4py needs Open MPI's launcher: mpirun -n {comm.size} python -m tutti.bench")
    module = importlib.import_module("mpi4py.MPI")
    all_reduce = module.COMM_WORLD.Allreduce
    vendor, version = module.get_vendor()
    note = f"mpi4py runs on {vendor} {'.'.join(map(str, version))}"
    return Library(
        "mpi4py", sys.modules["mpi4py"].__version__, lambda x, out: lambda: all_reduce(x, out), notes=(note,)
    )


class _NcclId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


def _open_nccl(path: str | None) -> ctypes.CDLL:
    wheels = (Path(folder, "nvidia/nccl/lib/libnccl.so.2") for folder in sys.path)
    found = path or next((str(wheel) for wheel in wheels if wheel.exists()), "libnccl.so.2")
    # NCCL calls some of its own exported functions, and must not reach those of a drop-in that is preloaded.
    binding = os.RTLD_DEEPBIND if hasattr(ctypes.CDLL(None), "ncclGetVersion") else 0
    try:
        library = ctypes.CDLL(found, binding)
    except OSError as error:
        raise Unavailable(f"NCCL cannot be loaded: {error}") from None
    if not hasattr(library, "ncclAllReduce"):
        raise Unavailable(f"{found} is not NCCL")
    if not path and hasattr(library, "tutti_version"):
        raise Unavailable("libnccl.so.2 is Tutti's own drop-in here; give --vs the path of another")
    library.ncclGetErrorString.restype = ctypes.c_char_p
    return library


def nccl(comm: Communicator, path: str | None, address: Callable[[Any], int]) -> Library:
    """It is called on bare addresses and the default stream, which is the least that any binding of it does."""
    library = _open_nccl(path)
    version, id, handle = ctypes.c_int(), _NcclId(), ctypes.c_void_p()
    library.ncclGetVersion(ctypes.byref(version))
    release = f"{version.value // 10000}.{version.value // 100 % 100}.{version.value % 100}"

    def agree(result: int) -> None:
        worst = int(comm.all_reduce(numpy.array([result]), op="max")[0])
        if worst:
            raise Unavailable(f"NCCL {release} did not start: {library.ncclGetErrorString(worst).decode()}")

    agree(library.ncclGetUniqueId(ctypes.byref(id)) if comm.rank == 0 else 0)
    comm.broadcast(numpy.asarray(id.bytes))
    agree(library.ncclCommInitRank(ctypes.byref(handle), comm.size, id, comm.rank))

    def bind(x: Any, out: Any) -> Callable[[], None]:
        buffers = ctypes.c_void_p(address(x)), ctypes.c_void_p(address(out)), ctypes.c_size_t(len(x))

        def call() -> None:
            result = library.ncclAllReduce(*buffers, _NCCL_FLOAT32, _NCCL_SUM, handle, None)
            if result:
                sys.exit(f"ncclAllReduce failed: {library.ncclGetErrorString(result).decode()}")

        return call

    return Library("NCCL", release, bind, lambda: library.ncclCommDestroy(handle))
