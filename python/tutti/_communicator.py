"""Communicators and groups."""

from __future__ import annotations

import math
import os
import re
import threading
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Literal, TypeVar, Union, overload

from . import _moe, _native
from ._arrays import Array, ScaledSum, stream_handle
from ._channels import SymmetricBuffer
from ._errors import ArgumentError, Error
from ._groups import fails_group, refuse
from ._memory import Registration
from ._plans import Choice, Plan
from ._windows import Window

if TYPE_CHECKING:
    from typing_extensions import Self

Op = Union[Literal["sum", "prod", "max", "min", "avg", "and", "or", "xor"], ScaledSum]
A = TypeVar("A", bound=Array)

_DEFAULT, _CPU, _GPU = range(3)  # tutti_backend, but that the last stands for AMD's GPUs too
_CURRENT_DEVICE = -1
_COLORS = 2**31


def create_id() -> bytes:
    """Names one communicator to be. Call it on one rank, and bring the bytes to the others by any means."""
    return _native.create_id()


def setting(name: str) -> str:
    """A setting such as NCCL_ALGO, as the environment or a conf file has it now; or else its default."""
    return _native.read_setting(name)


def _parse_device(device: object) -> tuple[int, int]:
    if device is None:
        return _DEFAULT, _CURRENT_DEVICE
    match = re.fullmatch(r"cpu|cuda(?::(\d{1,9}))?", f"cuda:{device}" if isinstance(device, int) else str(device))
    if not match:
        raise ArgumentError(f"device is {device!r}; it must be 'cpu', 'cuda', 'cuda:N' or a GPU's number")
    return _CPU if match[0] == "cpu" else _GPU, int(match[1] or _CURRENT_DEVICE)


def _parse_timeout(timeout: float | None) -> float:
    if timeout is None:
        return 0  # the library's word for its default
    if not timeout > 0:
        raise ArgumentError(f"timeout is {timeout!r}; it must be more than 0 seconds, or None for the default")
    return timeout


def _tidy(process: int, call: Callable[..., None], *arguments: object) -> None:
    # A forked child must leave its parent's GPU alone. A failure has reached stderr already.
    if os.getpid() == process:
        with suppress(Error):
            call(*arguments)


class Communicator:
    """One rank of `size`. Every rank makes the same collective calls in the same order.

    A call on host arrays returns when its work is done. A call on GPU arrays is enqueued on `stream`, by default the
    framework's current one. Arrays are never copied, and only their number of elements matters, not their shape.
    """

    _call_options: tuple[str | None, int, int, bool] = (None, 0, 0, False)

    @fails_group
    def __init__(
        self,
        id: bytes,
        rank: int,
        size: int,
        *,
        device: object = None,
        timeout: float | None = None,
        name: str | None = None,
    ) -> None:
        """Joins the ranks that were given this result of create_id(). The options are those of from_env()."""
        self._adopt(
            _native.create(bytes(memoryview(id)), rank, size, *_parse_device(device), _parse_timeout(timeout), name)
        )

    @classmethod
    @fails_group
    def from_env(cls, *, device: object = None, timeout: float | None = None, name: str | None = None) -> Communicator:
        """Joins the ranks that `tutti run`, torchrun, mpirun or srun started. With no launcher, there is one rank.

        `device` is "cpu", "cuda", "cuda:N" or N; by default $TUTTI_DEVICE, or else a GPU if there is one. Host arrays
        work in any case. `timeout` is the seconds to wait for a peer, by default $TUTTI_TIMEOUT. `name` is for the log.
        """
        return cls.__new__(cls)._adopt(
            _native.create(None, 0, 0, *_parse_device(device), _parse_timeout(timeout), name)
        )

    def _adopt(self, pair: object) -> Communicator:
        self._pair = pair
        self._rank, self._size, self._gpu = _native.describe(pair)
        # At exit the peers need only our work on the GPU. Closing would wait for a daemon thread that is in a call.
        weakref.finalize(self, _tidy, os.getpid(), _native.synchronize, pair)
        weakref.finalize(self, _tidy, os.getpid(), _native.close, pair, True).atexit = False
        return self

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def size(self) -> int:
        return self._size

    @property
    def gpu(self) -> int | None:
        """The number of the GPU whose arrays this rank takes."""
        return None if self._gpu < 0 else self._gpu

    @property
    def device(self) -> str:
        """As PyTorch names it: "cuda:N", or "cpu" if there is no GPU."""
        return "cpu" if self._gpu < 0 else f"cuda:{self._gpu}"

    def __repr__(self) -> str:
        return f"<tutti.Communicator: rank {self._rank} of {self._size} on {self.device}>"

    def __reduce__(self) -> str:
        raise TypeError("a Communicator cannot be copied or pickled; send the bytes of create_id() instead")

    # ---- Collectives ----

    @overload
    def all_reduce(self, x: A, out: None = None, *, op: Op = "sum", stream: object = None) -> A: ...
    @overload
    def all_reduce(self, x: Array, out: A, *, op: Op = "sum", stream: object = None) -> A: ...
    def all_reduce(self, x: Array, out: Array | None = None, *, op: Op = "sum", stream: object = None) -> Array:
        """Reduces all ranks' `x`, in place or into `out`, and returns that array."""
        out = x if out is None else out
        _native.run(self._pair, _native.all_reduce, x, out, op, 0, stream)
        return out

    def reduce(
        self, x: Array, out: Array | None = None, *, root: int = 0, op: Op = "sum", stream: object = None
    ) -> None:
        """Reduces all ranks' `x` at the root, in place or into `out`. Other ranks ignore `out`."""
        out = x if out is None else out
        _native.run(self._pair, _native.reduce, x, out if root == self._rank else ..., op, root, stream)

    @overload
    def broadcast(self, x: A, out: None = None, *, root: int = 0, stream: object = None) -> A: ...
    @overload
    def broadcast(self, x: Array | None, out: A, *, root: int = 0, stream: object = None) -> A: ...
    def broadcast(self, x: Array | None, out: Array | None = None, *, root: int = 0, stream: object = None) -> Array:
        """Copies the root's `x` to every rank's `x` or `out`, and returns that array."""
        out = x if out is None else out
        if out is None:
            refuse("broadcast: x and out are both None")
        source = x if root == self._rank or x is out else ...
        _native.run(self._pair, _native.broadcast, source, out, "sum", root, stream)
        return out

    def all_gather(self, x: Array, out: A, *, stream: object = None) -> A:
        """Fills `out` with every rank's `x`, in rank order, and returns it. `x` may be this rank's slice of `out`."""
        _native.run(self._pair, _native.all_gather, x, out, "sum", 0, stream)
        return out

    def reduce_scatter(self, x: Array, out: A, *, op: Op = "sum", stream: object = None) -> A:
        """Reduces all ranks' `x`, and returns this rank's slice of it in `out`, which may be that slice of `x`."""
        _native.run(self._pair, _native.reduce_scatter, x, out, op, 0, stream)
        return out

    def gather(self, x: Array, out: Array | None = None, *, root: int = 0, stream: object = None) -> None:
        """Fills the root's `out` with every rank's `x`, in rank order. Other ranks ignore `out`."""
        if root == self._rank and out is None:
            refuse("gather: the root needs out")
        _native.run(self._pair, _native.gather, x, out if root == self._rank else ..., "sum", root, stream)

    def scatter(self, x: Array | None, out: A, *, root: int = 0, stream: object = None) -> A:
        """Returns this rank's slice of the root's `x` in `out`. Other ranks ignore `x`."""
        _native.run(self._pair, _native.scatter, x if root == self._rank else ..., out, "sum", root, stream)
        return out

    @overload
    def all_to_all(self, x: A, out: None = None, *, stream: object = None) -> A: ...
    @overload
    def all_to_all(self, x: Array, out: A, *, stream: object = None) -> A: ...
    def all_to_all(self, x: Array, out: Array | None = None, *, stream: object = None) -> Array:
        """Sends slice r of `x` to rank r, and receives rank r's in slice r of `x` or `out`, which it returns."""
        out = x if out is None else out
        _native.run(self._pair, _native.all_to_all, x, out, "sum", 0, stream)
        return out

    @fails_group
    def all_to_all_v(
        self,
        x: Array,
        out: A,
        *,
        counts: Iterable[int],
        out_counts: Iterable[int],
        offsets: Iterable[int] | None = None,
        out_offsets: Iterable[int] | None = None,
        stream: object = None,
    ) -> A:
        """An all-to-all whose slices have these numbers of elements, one for each rank.

        Without offsets, an array's slices lie side by side and must fill it. With them, it may have gaps and room to spare.
        """
        sent_at = None if offsets is None else tuple(offsets)
        received_at = None if out_offsets is None else tuple(out_offsets)
        _native.run_uneven(self._pair, x, tuple(counts), sent_at, out, tuple(out_counts), received_at, stream)
        return out

    @fails_group
    def all_to_all_v_on_device(self, x: Array, out: A, *, counts: Array, out_counts: Array, stream: object = None) -> A:
        """Sends `counts[r]` rows of `x` to rank r, and fills `out_counts` with how many came from each into `out`.

        Both are int64 arrays beside `x`, which are used only when the call runs. Slices lie side by side from the start.
        """
        row, out_row = (tuple(getattr(array, "shape", ())[1:]) for array in (x, out))
        if row != out_row:
            refuse(f"all_to_all_v_on_device: a row of x has the shape {row}, but one of out has {out_row}")
        _native.run_by_device_counts(self._pair, x, out, counts, out_counts, math.prod(row), self._size, stream)
        return out

    @fails_group
    def all_gather_v(self, x: Array, out: A, *, counts: Iterable[int], stream: object = None) -> A:
        """An all-gather in which rank r's `x` has `counts[r]` elements."""
        _native.run_sliced(self._pair, x, out, tuple(counts), None, stream)
        return out

    @fails_group
    def reduce_scatter_v(self, x: Array, out: A, *, counts: Iterable[int], op: Op = "sum", stream: object = None) -> A:
        """A reduce-scatter in which rank r's `out` has `counts[r]` elements."""
        _native.run_sliced(self._pair, x, out, tuple(counts), str(op), stream)
        return out

    @fails_group
    def barrier(self, *, stream: object = None) -> None:
        """Returns when every rank has called it. With `stream`, the ranks' streams wait for each other instead."""
        _native.run_barrier(self._pair, stream is not None, 0 if stream is None else stream_handle(stream))

    def send(self, x: Array, peer: int, *, stream: object = None) -> None:
        """Sends `x` to `peer`. It may wait for the receive, so put calls that must move together in a group."""
        _native.run(self._pair, _native.send, x, ..., "sum", peer, stream)

    def recv(self, x: A, peer: int, *, stream: object = None) -> A:
        """Receives the next message of `peer` in `x`, which has its size and type, and returns it."""
        _native.run(self._pair, _native.recv, ..., x, "sum", peer, stream)
        return x

    # ---- Other communicators ----

    @overload
    def split(self, color: int, key: int = 0) -> Communicator: ...
    @overload
    def split(self, color: None, key: int = 0) -> None: ...
    @fails_group
    def split(self, color: int | None, key: int = 0) -> Communicator | None:
        """Collective. Ranks of one colour form a communicator, ordered by key and then by rank. None joins none."""
        if color is None:
            _native.split_into_none(self._pair)
            return None
        if not 0 <= color < _COLORS:
            raise ArgumentError(f"split: color is {color}; it must be from 0 to {_COLORS - 1}, or None")
        return self.__new__(type(self))._adopt(_native.split(self._pair, color, key))

    def lost(self) -> list[int]:
        """The ranks that this one knows to have died or left. It does not wait, so another rank may know more."""
        sides = {False, self._gpu >= 0}
        return sorted({rank for on_gpu in sides for rank in array("i", _native.list_lost(self._pair, on_gpu, False))})

    def agree_lost(self) -> list[int]:
        """Collective among the survivors, which all get the same list, to give to shrink()."""
        agreed: Future[bytes] = Future()

        def agree() -> None:
            try:
                agreed.set_result(_native.list_lost(self._pair, False, True))
            except Exception as error:  # noqa: BLE001
                agreed.set_exception(error)

        # Only closing ends this wait, and Ctrl-C merely revokes. So another thread does it.
        threading.Thread(target=agree, daemon=True).start()
        return list(array("i", agreed.result()))

    @fails_group
    def shrink(self, excluded: Iterable[int]) -> Communicator:
        """A communicator without these ranks, which do not call and may be dead. This one may have failed."""
        return self.__new__(type(self))._adopt(_native.shrink(self._pair, array("i", excluded).tobytes()))

    def grow_id(self) -> bytes:
        """Call it on one rank before each grow(), and bring the bytes to the newcomers by any means."""
        return _native.grow_id(self._pair)

    @fails_group
    def grow(self, size: int) -> Communicator:
        """Collective. These ranks, with their numbers, and newcomers that call Communicator(id, rank, size)."""
        return self.__new__(type(self))._adopt(_native.grow(self._pair, size))

    # ---- The rest ----

    @fails_group
    def symmetric(self, nbytes: int, *, host: bool = False) -> SymmetricBuffer:
        """Collective. Gives every rank that many zeros for its own kernels: on its GPU, if it has one, unless `host`."""
        return SymmetricBuffer(self._pair, nbytes, self._gpu >= 0 and not host)

    @fails_group
    def window(self, nbytes: int, *, host: bool = False) -> Window:
        """Collective. Like symmetric(), for one-sided calls."""
        return Window(self._pair, nbytes, self._gpu >= 0 and not host)

    @fails_group
    def moe(
        self,
        *,
        experts: int,
        top_k: int,
        hidden: int,
        max_tokens: int,
        dtype: object,
        layout: _moe.Layout = "rank",
        row_bytes: int = 0,
        scale_bytes: int = 0,
        alignment: int = 0,
        slots: int = 2,
    ) -> _moe.MoE:
        """Collective. An exchange of tokens, in which rank r holds the r-th run of `experts / size` experts.

        `dtype` is that of the results, and of the tokens unless they are `row_bytes` of any type. With `layout="expert"`
        each expert's rows start at a multiple of `alignment`. `slots` dispatches can be in flight.
        """
        shape = experts, top_k, hidden, max_tokens, _moe.parse_type(dtype), _moe.parse_layout(layout)
        return _moe.MoE(self._pair, _moe.Options(*shape, row_bytes, scale_bytes, alignment, slots))

    def set_algorithm(self, name: str) -> None:
        """Forces an algorithm on later calls, until "auto". All ranks must force the same one."""
        _native.set_algorithm(self._pair, name)

    @contextmanager
    def call_options(
        self, *, algorithms: str | None = None, min_blocks: int = 0, max_blocks: int = 0, may_fall_back: bool = False
    ) -> Iterator[None]:
        """Narrows the choice for the collectives in a `with` block. All ranks must give a call the same options.

        `algorithms` is as in "ring,tree" or "^mesh". A call that none of them can serve raises, unless it may fall back.
        """
        outer, inner = self._call_options, (algorithms, min_blocks, max_blocks, may_fall_back)
        _native.set_call_options(self._pair, *inner)
        self._call_options = inner
        try:
            yield
        finally:
            self._call_options = outer
            with suppress(Error):  # it may have been closed
                _native.set_call_options(self._pair, *outer)

    def explain(
        self, collective: str, count: int, dtype: str = "float32", *, op: str = "sum", root: int = 0, host: bool = False
    ) -> Choice:
        """How a call of that name would run: on the GPU, if there is one, unless `host`. `count` is as in C."""
        return Choice(
            *_native.explain_call(self._pair, self._gpu >= 0 and not host, collective, count, dtype, op, root)
        )

    def add_plan(self, plan: Plan) -> None:
        """From now on the plan runs the calls in its range of sizes. All ranks must add the same plans."""
        _native.add_plan(self._pair, plan._plan)

    def run_plan(
        self, plan: Plan, x: Array | None, out: Array | None, *, op: Op = "sum", stream: object = None
    ) -> None:
        """One call of the plan's collective, with the plan's root. An array that this rank does not use is None."""
        source, target = (... if given is None else given for given in (x, out))
        collective = getattr(_native, plan.collective)
        _native.run(self._pair, collective, source, target, op, plan.root, stream, plan._plan)

    def register(self, x: Array) -> Registration:
        """Lets the peers map an array in memory of allocate(). Large calls then skip staging, if all ranks have done so."""
        return Registration(self._pair, x)

    def synchronize(self) -> None:
        """Waits for the work enqueued so far, and raises its failure."""
        _native.synchronize(self._pair)

    def suspend(self) -> None:
        """Collective. Waits for the work so far, and frees nearly all of memory(). Calls on that device then raise."""
        _native.set_suspended(self._pair, True)

    def resume(self) -> None:
        """Collective. Undoes suspend(). Graphs that were captured before it can be replayed again."""
        _native.set_suspended(self._pair, False)

    def memory(self) -> int:
        """The bytes that this rank holds on its device."""
        return _native.count_memory(self._pair)

    def revoke(self) -> None:
        """Stops this rank's running work and fails its later calls, but for split and shrink. Any thread."""
        _native.revoke(self._pair)

    def close(self) -> None:
        """Waits for this rank's work on the GPU and frees the communicator. It raises a failure not yet raised."""
        _native.close(self._pair, True)

    def abort(self) -> None:
        """Stops this rank's work and frees the communicator. Any thread."""
        _native.close(self._pair, False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        """Closes the communicator, or aborts it after an exception other than sys.exit()."""
        _native.close(self._pair, kind is None or issubclass(kind, SystemExit))
