"""Collective communication for GPUs and CPUs, on the arrays of NumPy, PyTorch and CuPy.

>>> with tutti.Communicator.from_env() as comm:
...     comm.all_reduce(x)
"""

from . import _native
from ._arrays import Array, ScaledSum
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
from ._memory import Registration, allocate
from ._moe import Dispatched, MoE
from ._plans import Choice, Explanation, Plan, explain
from ._windows import Window

__version__ = f"{_native.version // 10000}.{_native.version // 100 % 100}.{_native.version % 100}"

__all__ = [
    "AbortedError",
    "ArgumentError",
    "Array",
    "Channels",
    "Choice",
    "Communicator",
    "Dispatched",
    "Error",
    "Explanation",
    "Kind",
    "Memory",
    "MismatchError",
    "MoE",
    "Op",
    "PeerError",
    "PeerTimeoutError",
    "Plan",
    "Registration",
    "ScaledSum",
    "SymmetricBuffer",
    "UnsupportedError",
    "UsageError",
    "Window",
    "allocate",
    "create_id",
    "explain",
    "group",
    "include_path",
    "setting",
]
