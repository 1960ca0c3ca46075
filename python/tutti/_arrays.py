"""Arrays as DLPack capsules, and streams as CUDA's handles."""

from __future__ import annotations

import functools
import sys
from typing import Any, NamedTuple, Protocol

from ._errors import ArgumentError

_ROCM = 10
_GPU_DEVICE_TYPES = (2, _ROCM, 13)
_NO_WAIT = -1
_LEGACY_STREAM = 1  # DLPack's name for CUDA's stream 0, which CUDA knows too. ROCm's keeps its own

# DLPack's codes for the types of ml_dtypes that Tutti reduces, and for all that it only moves.
_CODES = {"bfloat16": 4, "float8_e4m3fn": 10, "float8_e4m3fnuz": 11, "float8_e5m2": 12, "float8_e5m2fnuz": 13}
_OPAQUE = 3
_POINTERS = -1

# Types whose __dlpack__ is older than DLPack 1.0, and so cannot say that an array is read-only.
_unversioned: set[type] = set()


class Array(Protocol):
    """What NumPy, PyTorch, CuPy and others have in common."""

    def __dlpack__(self) -> Any: ...
    def __dlpack_device__(self) -> tuple[Any, int]: ...


class ScaledSum(NamedTuple):
    """An operator: the sum of each rank's values times that rank's `scale`, which is one element of their type.

    A scale on the host is read at once, and one on the GPU when the call runs.
    """

    scale: Array


class Span(tuple[int, int, int, int]):
    """An address, a count, a tutti_type, and a GPU or -1: for the package's own calls, which keep the memory alive."""

    __slots__ = ()


def stream_handle(stream: Any) -> int:
    if isinstance(stream, int) and stream >= 0:
        return stream
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    for name in ("cuda_stream", "ptr"):
        if hasattr(stream, name):
            return int(getattr(stream, name))
    raise ArgumentError(f"stream is {stream!r}; it must be a stream of PyTorch or CuPy, or CUDA's handle of one")


def _current_stream(array: object, gpu: int) -> int | None:
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and isinstance(array, torch.Tensor):
        return int(torch._C._cuda_getCurrentRawStream(gpu))
    if cupy and isinstance(array, cupy.ndarray):
        return int(cupy.cuda.get_current_stream(gpu).ptr)
    return None


@functools.lru_cache(maxsize=256, typed=True)
def describe(dtype: Any) -> tuple[int, bytes, object]:
    """A NumPy type's code, for when an array's struct does not tell it; its name; and if it has fields, one without."""
    code = _POINTERS if dtype.hasobject else _CODES.get(dtype.type.__name__, _OPAQUE)
    plain = sys.modules["numpy"].dtype(f"V{dtype.itemsize}") if dtype.names is not None and code == _OPAQUE else None
    return code, str(dtype).encode(), plain


def _export_plain_tensor(tensor: Any, stream: object) -> tuple[object, int] | None:
    """PyTorch's __dlpack__ takes longer than a small collective, so it is left the cases where it has work to do."""
    torch = sys.modules.get("torch")
    if not torch or type(tensor) is not torch.Tensor:
        return None
    if tensor.layout is not torch.strided or tensor.is_conj() or tensor.is_neg():
        return None
    if not tensor.is_cuda:
        return (torch.utils.dlpack.to_dlpack(tensor), 0) if tensor.is_cpu else None
    current = _current_stream(tensor, tensor.get_device()) or 0
    if stream is not None and stream_handle(stream) != current:
        return None
    return torch.utils.dlpack.to_dlpack(tensor), current


def _export_any(array: Any, name: str, stream: object) -> tuple[object, int]:
    try:
        device_type, gpu = array.__dlpack_device__()
    except AttributeError:
        raise TypeError(f"{name} must be an array that supports DLPack, not {type(array).__name__}") from None
    if hasattr(array, "is_neg") and array.is_neg():  # PyTorch's capsule would drop the sign
        raise ArgumentError(f"{name} is a view that negates its memory: use resolve_neg()")
    handle, waiter = 0, None
    if device_type in _GPU_DEVICE_TYPES:
        current = _current_stream(array, gpu)
        handle = (current or 0) if stream is None else stream_handle(stream)
        # The framework makes any other stream wait for its current one.
        waiter = _NO_WAIT if handle == current else handle or (0 if device_type == _ROCM else _LEGACY_STREAM)
    if type(array) not in _unversioned:
        try:
            return array.__dlpack__(stream=waiter, max_version=(1, 1)), handle
        except TypeError:
            _unversioned.add(type(array))
    return array.__dlpack__() if waiter is None else array.__dlpack__(stream=waiter), handle


def export(array: Any, name: str, stream: object) -> tuple[object, int]:
    """Gives the array's capsule, and the stream to use it on: `stream`, or else its framework's current one.

    The C half calls this for all arrays but NumPy's.
    """
    if getattr(array, "requires_grad", False):
        array = array.detach()  # as with torch.distributed, autograd does not see the call
    try:
        return _export_plain_tensor(array, stream) or _export_any(array, name, stream)
    except BufferError as error:
        raise ArgumentError(f"{name} cannot be used: {error}") from None
