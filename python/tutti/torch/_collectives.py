"""The collectives of a process group, under the names that PyTorch 2.16 calls."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _native
from .._errors import ArgumentError
from ._call import Call, blank, copy_all, plain
from ._group import Group, only
from ._work import Work

_SUM = dist.ReduceOp(dist.ReduceOp.SUM)

# From this size on, a broadcast from each rank costs less than gathering in one buffer and copying from there.
_LARGE_BYTES = 256 << 10


class Collectives(Group):
    """`opts` is PyTorch's options for the call. Without them it is an asynchronous sum, or has the root 0.

    An asynchronous call gives a Work. As with NCCL another gives None, which saves most of a small call's time.
    """

    _always_gives_work = False

    def _begin(self, like: Tensor, results: list[Tensor]) -> Call:
        return Call(self._cpu if like.is_cpu else self._gpu_queue(like.device), results)

    def _run(self, call: Call, opts: Any) -> Any:
        self._collectives += 1
        if opts is None or opts.asyncOp:
            return self._note(call.queue.start(call))
        call.queue.run(call)
        return Work(call.results) if self._always_gives_work else None

    def _each_rank(self, tensors: list[Tensor], like: Tensor) -> list[Tensor]:
        if len(tensors) != self._size:
            raise ArgumentError(f"the list has {len(tensors)} tensors, but there are {self._size} ranks")
        for tensor in tensors:
            if tensor.dtype != like.dtype or tensor.device != like.device:
                found, wanted = (f"{each.dtype} on {each.device}" for each in (tensor, like))
                raise ArgumentError(f"the list has a tensor of {found}, but the call's is of {wanted}")
        return tensors

    def _check_own(self, listed: Tensor, own: Tensor) -> None:
        if listed.numel() != own.numel():
            raise ArgumentError(f"this rank's tensor has {own.numel()} elements, but the list's has {listed.numel()}")

    def _root(self, opts: Any) -> int:
        root: int = opts.rootRank if opts else 0
        if not 0 <= root < self._size:
            raise ArgumentError(f"the root is {root}, but the ranks are 0 to {self._size - 1}")
        return root

    # ---- Reductions ----

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> Any:
        tensor = only(tensors)
        return self.allreduce_sparse(tensors, opts) if tensor.is_sparse else self.allreduce_coalesced(tensors, opts)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Any:
        call = self._begin(first(tensors), tensors)
        for tensor in tensors:
            x = call.writes(tensor, True)
            call.add(_native.all_reduce, x, x, call.operator(opts.reduceOp if opts else _SUM, tensor))
        return self._run(call, opts)

    def allreduce_sparse(self, tensors: list[Tensor], opts: Any = None) -> Any:
        """It blocks, because the sizes of the result must reach the host."""
        tensor = only(tensors)
        if opts and opts.reduceOp.op != dist.ReduceOp.SUM:
            raise ArgumentError(f"sparse tensors take only SUM, not {opts.reduceOp.op.name}")
        own = tensor.detach().coalesce()
        counts = torch.empty(self._size, dtype=torch.int64, device=tensor.device)
        self.all_gather_single(counts, counts.new_tensor([own._nnz()])).wait()
        sizes, gathered = counts.tolist(), []
        for part in (own.indices().t(), own.values()):
            gathered.append(part.new_empty((sum(sizes), *part.shape[1:])))
            self.allgather([list(gathered[-1].split(sizes))], [part]).wait()
        total = torch.sparse_coo_tensor(gathered[0].t(), gathered[1], own.shape, check_invariants=False)
        with torch.no_grad():
            tensor.copy_(total.coalesce())
        return Work(tensors)

    def reduce(self, tensors: list[Tensor], opts: Any = None) -> Any:
        tensor, root = only(tensors), self._root(opts)
        call = self._begin(tensor, tensors)
        x = call.writes(tensor, True) if root == self._rank else call.reads(tensor)
        op = call.operator(opts.reduceOp if opts else _SUM, tensor)
        call.add(_native.reduce, x, x if root == self._rank else ..., op, root)
        return self._run(call, opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Any:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Any:
        call = self._begin(first(outputs), outputs)
        for output, input in in_pairs(outputs, inputs):
            op = call.operator(opts.reduceOp if opts else _SUM, input)
            call.add(_native.reduce_scatter, call.reads(input), call.writes(output), op)
        return self._run(call, opts)

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None) -> Any:
        call = self._begin(first(outputs), outputs)
        for output, parts in in_pairs(outputs, inputs):
            self._check_own(self._each_rank(parts, output)[self._rank], output)
            op, out = call.operator(opts.reduceOp if opts else _SUM, output), call.writes(output)
            if all(part.numel() == output.numel() for part in parts):
                whole = torch.cat([plain(part).detach().view(-1) for part in parts])
                call.add(_native.reduce_scatter, call.reads(whole), out, op)
                continue
            for root, part in enumerate(parts):
                call.add(_native.reduce, call.reads(part), out if root == self._rank else ..., op, root)
        return self._run(call, opts)

    # ---- Copies ----

    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> Any:
        tensor, root = only(tensors), self._root(opts)
        call = self._begin(tensor, tensors)
        x = call.reads(tensor) if root == self._rank else call.writes(tensor)
        call.add(_native.broadcast, x, x, root=root)
        return self._run(call, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Any:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Any:
        call = self._begin(first(outputs), outputs)
        for output, input in in_pairs(outputs, inputs):
            call.add(_native.all_gather, call.reads(input), call.writes(output))
        return self._run(call, opts)

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Any:
        call = self._begin(first(inputs), [part for parts in outputs for part in parts])
        for parts, input in in_pairs(outputs, inputs):
            self._check_own(self._each_rank(parts, input)[self._rank], input)
            if input.nbytes < _LARGE_BYTES and all(part.numel() == input.numel() for part in parts):
                whole = blank(input, self._size)
                call.add(_native.all_gather, call.reads(input), call.reads(whole))
                call.tensors += parts
                call.copies += zip(parts, whole.unbind())
                continue
            # The input may be any of the outputs, so it is saved first.
            copy_all([(parts[self._rank], plain(input))])
            for root, part in enumerate(parts):
                x = call.reads(part) if root == self._rank else call.writes(part)
                call.add(_native.broadcast, x, x, root=root)
        return self._run(call, opts)

    def allgather_coalesced(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Any:
        """`outputs` has a list for each rank."""
        if any(len(row) != len(inputs) for row in outputs):
            raise ArgumentError(f"each rank's list of outputs must have as many tensors as the inputs, {len(inputs)}")
        return self.allgather([list(parts) for parts in zip(*outputs)], inputs, opts)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Any:
        root = self._root(opts)
        call = self._begin(input, [output])
        call.add(_native.gather, call.reads(input), call.writes(output) if root == self._rank else ..., root=root)
        return self._run(call, opts)

    def _exchange(self, sent: dict[int, Tensor], received: dict[int, Tensor], opts: Any) -> Any:
        """Messages need no buffer that holds all parts side by side."""
        call = self._begin(first([*sent.values(), *received.values()]), list(received.values()))
        for peer, tensor in sent.items():
            call.add(_native.send, call.reads(tensor), ..., root=peer)
        for peer, tensor in received.items():
            call.add(_native.recv, ..., call.writes(tensor), root=peer)
        return self._run(call, opts)

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Any:
        input, root = only(inputs), self._root(opts)
        parts = self._each_rank(only(outputs), input) if root == self._rank else []
        return self._exchange({root: input}, dict(enumerate(parts)), opts)

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None) -> Any:
        output, root = only(outputs), self._root(opts)
        parts = self._each_rank(only(inputs), output) if root == self._rank else []
        return self._exchange(dict(enumerate(parts)), {root: output}, opts)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Any:
        sent, received = (dict(enumerate(self._each_rank(parts, first(inputs)))) for parts in (inputs, outputs))
        return self._exchange(sent, received, opts)

    def _counts(self, tensor: Tensor, total: int, rows: list[int]) -> tuple[int, ...]:
        height = tensor.size(0) if tensor.dim() else 1
        rows = rows or [height // self._size] * self._size
        if len(rows) != self._size or sum(rows) != height:
            raise ArgumentError(f"the splits {rows} do not cut a tensor of {height} rows for {self._size} ranks")
        return tuple(total // height * each if each else 0 for each in rows)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_splits: list[int], input_splits: list[int], opts: Any = None
    ) -> Any:
        call = self._begin(input, [output])
        x, out = call.reads(input), call.writes(output)
        if output_splits or input_splits:
            sent, received = self._counts(input, x[1], input_splits), self._counts(output, out[1], output_splits)
            call.steps.append((_native.run_uneven, (call.queue.pair, x, sent, None, out, received, None)))
        else:
            call.add(_native.all_to_all, x, out)
        return self._run(call, opts)


def first(tensors: list[Tensor]) -> Tensor:
    if not tensors:
        raise ArgumentError("the call was given no tensor")
    return tensors[0]


def in_pairs(outputs: list[Any], inputs: list[Any]) -> zip[tuple[Any, Any]]:
    if len(outputs) != len(inputs):
        raise ArgumentError(f"the call has {len(outputs)} outputs, but {len(inputs)} inputs")
    return zip(outputs, inputs)
