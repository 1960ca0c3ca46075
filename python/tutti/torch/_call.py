"""One call of torch.distributed, as steps for the native module."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import ReduceOp

from .. import _native
from .._arrays import ScaledSum, Span
from .._errors import ArgumentError
from .._groups import group

_PLAIN = (torch.Tensor, torch.nn.Parameter)

# Each dtype that can be reduced, as a tutti_type and how many of those make one element. The rest move as bytes.
_NAMES = "int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64 bfloat16"
_TYPES: dict[torch.dtype, tuple[int, int]] = {
    **{getattr(torch, name): (getattr(_native, name), 1) for name in _NAMES.split()},
    **{
        getattr(torch, f"float8_{name}"): (getattr(_native, f"float8_{name}"), 1)
        for name in ("e5m2", "e4m3fnuz", "e5m2fnuz")
    },
    torch.float8_e4m3fn: (_native.float8_e4m3, 1),
    torch.bool: (_native.uint8, 1),
}
_TYPES.update({kind: (_TYPES[kind.to_real()][0], 2) for kind in (torch.complex32, torch.complex64, torch.complex128)})

_SUMS = {ReduceOp.SUM: "sum", ReduceOp.AVG: "avg"}
_BITWISE = {ReduceOp.BAND: "and", ReduceOp.BOR: "or", ReduceOp.BXOR: "xor"}
_ALL = {**_SUMS, **_BITWISE, ReduceOp.PRODUCT: "prod", ReduceOp.MAX: "max", ReduceOp.MIN: "min"}
# A sum of bools stays 0 or 1.
_LOGICAL = {**_BITWISE, ReduceOp.SUM: "or", ReduceOp.MAX: "or", ReduceOp.PRODUCT: "and", ReduceOp.MIN: "and"}
_OPS = {kind: _SUMS if kind.is_complex else _LOGICAL if kind is torch.bool else _ALL for kind in _TYPES}


def span_of(tensor: torch.Tensor) -> Span:
    kind, parts = _TYPES.get(tensor.dtype) or (_native.uint8, tensor.element_size())
    return Span((tensor.data_ptr(), tensor.numel() * parts, kind, tensor.get_device()))


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its memory holds its values in row-major order. Ranks need not agree in any other layout."""
    return type(tensor) in _PLAIN and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if is_plain(tensor) else blank(tensor).copy_(tensor.detach())


def blank(like: torch.Tensor, *rows: int) -> torch.Tensor:
    if like.layout is not torch.strided:
        raise ArgumentError(f"the tensor's layout is {like.layout}; only all_reduce takes one that is not dense")
    return torch.empty((*rows, *like.shape), dtype=like.dtype, device=like.device)


def copy_all(pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    # Only in this mode can parameters and inference tensors both be written.
    with torch._C._InferenceMode(True):
        for target, source in pairs:
            target.copy_(source if source.shape == target.shape else source.view(target.shape))


class Call:
    """Its steps run as one group. A tensor that is not plain goes by way of a copy."""

    __slots__ = ("copies", "queue", "results", "steps", "tensors")

    def __init__(self, queue: Any, results: list[torch.Tensor]) -> None:
        self.queue = queue  # a CpuQueue or a GpuQueue
        self.results = results
        self.steps: list[tuple[Callable[..., None], tuple[Any, ...]]] = []  # all arguments but the stream
        self.tensors: list[torch.Tensor] = []  # to keep alive until it has run
        self.copies: list[tuple[torch.Tensor, torch.Tensor]] = []  # to make then

    def reads(self, tensor: torch.Tensor) -> Span:
        tensor = plain(tensor)
        self.tensors.append(tensor)
        return span_of(tensor)

    def writes(self, tensor: torch.Tensor, reads_too: bool = False) -> Span:
        self.tensors.append(tensor)
        if is_plain(tensor):
            return span_of(tensor)
        staged = plain(tensor) if reads_too else blank(tensor)
        self.copies.append((tensor, staged))
        return self.reads(staged)

    def operator(self, op: ReduceOp, like: torch.Tensor) -> str | ScaledSum:
        dtype, kind = like.dtype, op.op
        try:
            return _OPS[dtype][kind]
        except KeyError:
            if kind != ReduceOp.PREMUL_SUM or dtype not in _TYPES or not (dtype.is_floating_point or dtype.is_complex):
                raise ArgumentError(f"Tutti cannot reduce {dtype} with {kind.name}") from None
        factor = op.__getstate__()[1]
        scale: Any = self.reads(torch.as_tensor(factor, dtype=dtype.to_real(), device=getattr(factor, "device", "cpu")))
        return ScaledSum(scale)

    def add(self, collective: int, x: object, out: object, op: object = "sum", root: int = 0) -> None:
        self.steps.append((_native.run, (self.queue.pair, collective, x, out, op, root)))

    def absorb(self, other: Call) -> None:
        self.results += other.results
        self.steps += other.steps
        self.tensors += other.tensors
        self.copies += other.copies

    def issue(self, stream: int) -> None:
        if len(self.steps) == 1:
            function, arguments = self.steps[0]
            function(*arguments, stream)
            return
        with group():
            for function, arguments in self.steps:
                function(*arguments, stream)
