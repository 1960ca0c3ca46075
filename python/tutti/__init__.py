"""Collective communication for GPUs and CPUs, on the arrays of NumPy, PyTorch and CuPy.

>>> with tutti.Communicator.from_env() as comm:
...     comm.all_reduce(x)
"""

from . import _native
from ._arrays import Array
from ._channels import Channels, Kind, Memory, SymmetricBuffer, include_path
from ._communicator import Communicator, Op, create_id, setting
from ._errors import (
    AbortedError,
    ArgumentError,
    Error,
    MismatchError,
    PeerError,
    PeerTimeoutError,
    UnsupportedError,
    UsageError,
)
from ._groups import group
from ._moe import Dispatched, MoE
from ._windows import Window

__version__ = f"{_native.version // 10000}.{_native.version // 100 % 100}.{_native.version % 100}"

__all__ = [
    "AbortedError",
    "ArgumentError",
    "Array",
    "Channels",
    "Communicator",
    "Dispatched",
    "Error",
    "Kind",
    "Memory",
    "MismatchError",
    "MoE",
    "Op",
    "PeerError",
    "PeerTimeoutError",
    "SymmetricBuffer",
    "UnsupportedError",
    "UsageError",
    "Window",
    "create_id",
    "group",
    "include_path",
    "setting",
]
