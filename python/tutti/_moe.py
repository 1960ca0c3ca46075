"""The exchange of tokens in a mixture-of-experts layer."""

from __future__ import annotations

import ctypes
import math
import sys
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Any, Literal

from . import _native
from ._errors import ArgumentError
from ._groups import fails_group
from ._shapes import FLOAT_TYPES, check_shape

Layout = Literal["rank", "expert"]

_LAYOUTS = ("rank", "expert")  # tutti_moe_layout


@dataclass(frozen=True)
class Options:
    """tutti_moe_options, in its order."""

    experts: int
    top_k: int
    hidden: int
    max_tokens: int
    type: int
    layout: int
    row_bytes: int
    scale_bytes: int
    alignment: int
    slots: int


def parse_layout(layout: object) -> int:
    if layout not in _LAYOUTS:
        raise ArgumentError(f"moe: layout is {layout!r}; it must be 'rank' or 'expert'")
    return _LAYOUTS.index(layout)


def _framework_of(array: object, call: str, name: str) -> Any:
    for module, kind in (("torch", "Tensor"), ("numpy", "ndarray"), ("cupy", "ndarray")):
        if isinstance(array, getattr(sys.modules.get(module), kind, ())):
            return sys.modules[module]
    raise TypeError(f"{call}: {name} must be an array of NumPy, PyTorch or CuPy, not {type(array).__name__}")


def _check_row(name: str, array: Any, option: str, nbytes: int) -> None:
    found = array.shape[1] * array.dtype.itemsize
    if found != nbytes:
        raise ArgumentError(f"dispatch: a row of {name} has {found} bytes, but {option} is {nbytes}")


class _GpuBytes:
    def __init__(self, owner: object, address: int, nbytes: int) -> None:
        self._owner = owner
        self.__cuda_array_interface__ = {"version": 3, "typestr": "|u1", "shape": (nbytes,), "data": (address, False)}


class _Slot:
    """The memory of one dispatch and its combines. Its arrays keep the exchange alive."""

    def __init__(self, exchange: object, number: int, gpu: int | None) -> None:
        self.exchange, self.number, self._gpu = exchange, number, gpu
        self._addresses = _native.query_moe(exchange, number)
        self.rows = self._addresses["rows"]
        self.dispatch = 0  # the number of the one that it holds
        self.awaits_combine = False
        self._views: dict[tuple[object, ...], Any] = {}

    def view(self, framework: Any, name: str, dtype: Any, shape: tuple[int, ...]) -> Any:
        key = framework, name, dtype, shape
        if key not in self._views:
            if isinstance(dtype, str):
                dtype = getattr(framework, dtype) if framework.__name__ == "torch" else framework.dtype(dtype)
            nbytes = math.prod(shape) * dtype.itemsize
            self._views[key] = self._bytes(framework, self._addresses[name], nbytes).view(dtype).reshape(shape)
        return self._views[key]

    def _bytes(self, framework: Any, address: int, nbytes: int) -> Any:
        if self._gpu is None:
            memory: Any = (ctypes.c_char * nbytes).from_address(address)
            memory.owner = self.exchange
            return framework.frombuffer(memory, dtype=framework.uint8)
        memory = _GpuBytes(self.exchange, address, nbytes)
        if framework.__name__ == "torch":
            return framework.as_tensor(memory, device=f"cuda:{self._gpu}")
        with framework.cuda.Device(self._gpu):
            return framework.asarray(memory)


class Dispatched:
    """What a rank has received, as views of the exchange's memory that hold until a later dispatch takes their slot.

    By rank, `rows` below is `size, max_tokens`. By expert it is one axis, with each expert's rows side by side.
    """

    def __init__(self, moe: MoE, slot: _Slot, x: Any, scales: Any) -> None:
        self._moe, self._slot, self._dispatch, self._count = moe, slot, slot.dispatch, x.shape[0]
        self._framework = _framework_of(x, "dispatch", "x")
        self._token = x.dtype, x.shape[1]
        self._scale = None if scales is None else (scales.dtype, scales.shape[1])
        options = self._options = moe._options
        self._rows = (slot.rows,) if options.layout else (slot.rows // options.max_tokens, options.max_tokens)
        self._choices = self._rows if options.layout else (*self._rows, options.top_k)

    def _rows_of(self, name: str, dtype: Any, width: int) -> Any:
        return self._slot.view(self._framework, name, dtype, (*self._rows, width))

    def _by_expert(self, name: str, extra: int) -> Any:
        length = self._options.experts // self._moe._size + extra
        return self._slot.view(self._framework, name, "int32", (length,)) if self._options.layout else None

    @cached_property
    def tokens(self) -> Any:
        """[rows, hidden], or as wide as `x` was. Empty rows hold anything."""
        return self._rows_of("tokens", *self._token)

    @cached_property
    def scales(self) -> Any:
        """Likewise, or None."""
        return self._scale and self._rows_of("scales", *self._scale)

    @cached_property
    def expert_ids(self) -> Any:
        """[rows, top_k] by rank, and [rows] by expert. -1 where the row is empty or the expert is another rank's."""
        return self._slot.view(self._framework, "expert_ids", "int32", self._choices)

    @cached_property
    def weights(self) -> Any:
        """Likewise, and 0 there."""
        return self._slot.view(self._framework, "weights", "float32", self._choices)

    @cached_property
    def counts(self) -> Any:
        """By expert, the number of rows of each of this rank's experts. Otherwise None."""
        return self._by_expert("counts", 0)

    @cached_property
    def offsets(self) -> Any:
        """By expert, the first row of each and then the end of the last. Otherwise None."""
        return self._by_expert("offsets", 1)

    @cached_property
    def results(self) -> Any:
        """[rows, hidden]: room for the experts' results, which a combine reads in place."""
        name = next(name for name, code in FLOAT_TYPES.items() if code == self._options.type)
        return self._rows_of("results", name, self._options.hidden)


class MoE:
    """Sends tokens to their experts' ranks, and sums the results back. It is freed once it and its arrays are collected.

    Keep it as long as a graph that has its calls.
    """

    def __init__(self, pair: object, options: Options) -> None:
        """Use Communicator.moe()."""
        self._pair, self._options, self._dispatches = pair, options, 0
        _, self._size, self._gpu = _native.describe(pair)
        self._slots: dict[bool, list[_Slot]] = {}
        self._slots_on(self._gpu >= 0)

    def _slots_on(self, on_gpu: bool) -> list[_Slot]:
        """Beside a GPU, the first dispatch of host arrays makes theirs."""
        if on_gpu not in self._slots:
            exchange = _native.create_moe(self._pair, on_gpu, astuple(self._options))
            gpu = self._gpu if on_gpu else None
            self._slots[on_gpu] = [_Slot(exchange, number, gpu) for number in range(self._options.slots)]
        return self._slots[on_gpu]

    def __reduce__(self) -> str:
        raise TypeError("an MoE exchange cannot be copied or pickled")

    @fails_group
    def dispatch(
        self, x: Any, expert_ids: Any, weights: Any = None, *, scales: Any = None, stream: object = None
    ) -> Dispatched:
        """Collective. `x` is [tokens, hidden], and the next two are [tokens, top_k], of int32 and float32.

        An id of -1 skips a choice. It takes the slot that has been idle longest, or else the oldest one in flight.
        """
        options = self._options
        on_gpu = _framework_of(x, "dispatch", "x").__name__ == "cupy" or getattr(x, "is_cuda", False)
        check_shape("dispatch", "x", x, (None, None if options.row_bytes else options.hidden))
        tokens = x.shape[0]
        if tokens > options.max_tokens:
            raise ArgumentError(f"dispatch: x has {tokens} tokens, but max_tokens is {options.max_tokens}")
        check_shape("dispatch", "expert_ids", expert_ids, (tokens, options.top_k))
        if weights is not None:
            check_shape("dispatch", "weights", weights, (tokens, options.top_k))
        if scales is not None or options.scale_bytes:
            check_shape("dispatch", "scales", scales, (tokens, None))
            _check_row("scales", scales, "scale_bytes", options.scale_bytes)
        if options.row_bytes:
            _check_row("x", x, "row_bytes", options.row_bytes)
        slot = min(self._slots_on(on_gpu and self._gpu >= 0), key=lambda slot: (slot.awaits_combine, slot.dispatch))
        _native.run_dispatch(self._pair, slot.exchange, slot.number, tokens, x, scales, expert_ids, weights, stream)
        slot.dispatch = self._dispatches = self._dispatches + 1
        slot.awaits_combine = True
        return Dispatched(self, slot, x, scales)

    @fails_group
    def combine(
        self, got: Dispatched, results: Any, out: Any = None, *, weighted: bool = False, stream: object = None
    ) -> Any:
        """Collective. Returns [tokens, hidden]: the sum of each token's rows of `results`, over the ranks that took it.

        `results` is [rows, hidden]. It is read in place if it is `got.results` or `got.tokens`. If `weighted`, each row is
        multiplied by its weight first; by rank, that is the sum of the row's weights.
        """
        if not isinstance(got, Dispatched) or got._moe is not self:
            raise ArgumentError("combine: got must come from this exchange's dispatch()")
        slot, shape = got._slot, (got._count, self._options.hidden)
        if got._dispatch != slot.dispatch:
            raise ArgumentError(f"combine: a later dispatch has taken got's slot, as there are {self._options.slots}")
        framework = _framework_of(results, "combine", "results")
        check_shape("combine", "results", results, (*got._rows, self._options.hidden))
        if out is None:
            is_torch = framework.__name__ == "torch"
            out = results.new_empty(shape) if is_torch else framework.empty_like(results, shape=shape)
        check_shape("combine", "out", out, shape)
        _native.run_combine(self._pair, slot.exchange, slot.number, got._count, results, out, weighted, stream)
        slot.awaits_combine = False
        return out
