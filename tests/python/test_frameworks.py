"""The arrays and streams of PyTorch and CuPy. All ranks of a job of two or more run this file."""

import importlib
import importlib.util
import os
import re
import runpy
import signal
import sys
import threading
import unittest

import numpy
import tutti
from harness import ROOT, Case, main

try:
    comm = tutti.Communicator.from_env()
except tutti.UnsupportedError as reason:
    print(f"Skipped: {reason}")
    sys.exit(77)
rank, size = comm.rank, comm.size
TOTAL = size * (size + 1) // 2
BUSY_CYCLES = 100_000_000  # long enough for a call on the wrong stream to overtake it


def find(name):
    return importlib.util.find_spec(name) and importlib.import_module(name)


torch = find("torch")
cupy = comm.gpu is not None and find("cupy")
needs_gpu = unittest.skipIf(comm.gpu is None, "there is no GPU")
needs_torch = unittest.skipUnless(torch, "PyTorch is not installed")
if torch and comm.gpu is not None:
    torch.cuda.set_device(comm.gpu)
if cupy:
    cupy.cuda.Device(comm.gpu).use()


@needs_torch
class Torch(Case):
    def full(self, value, count=1000, dtype=None):
        return torch.full((count,), float(value), device=comm.device).to(dtype)

    def test_every_type(self):
        for name in [
            "int8",
            "uint8",
            "int32",
            "int64",
            "float16",
            "bfloat16",
            "float32",
            "float64",
            "float8_e4m3fn",
            "float8_e5m2",
            "float8_e4m3fnuz",
            "float8_e5m2fnuz",
        ]:
            x = self.full(rank + 1, dtype=getattr(torch, name))
            self.assertIs(comm.all_reduce(x), x)
            self.same(x.float().cpu(), TOTAL)

    def test_views_and_truth_values(self):
        whole = self.full(0, 5 * size, torch.bool).view(size, 5)
        whole[rank, rank % 5] = True
        self.same(comm.all_gather(whole[rank], whole).cpu(), [[i == r % 5 for i in range(5)] for r in range(size)])

    def test_refusals(self):
        with self.refused("strided"):
            comm.all_reduce(self.full(1)[::2])
        with self.refused("resolve_neg"):
            comm.all_reduce(self.full(1, 1, torch.complex64).conj().imag)
        with self.refused("conjugate"):
            comm.broadcast(self.full(1, 1, torch.complex64).conj())
        with self.refused("layout"):
            comm.all_reduce(self.full(1).to_sparse())

    def test_a_parameter(self):
        x = torch.nn.Parameter(self.full(rank + 1))
        self.assertIs(comm.all_reduce(x), x)
        self.same(x.detach().cpu(), TOTAL)

    def test_a_symmetric_buffer_is_a_tensor(self):
        buffer = comm.symmetric(400)
        x = torch.as_tensor(buffer, device=comm.device).view(torch.float32)
        self.assertEqual(x.data_ptr(), buffer.address)
        self.same(comm.all_reduce(x.add_(rank + 1)).cpu(), TOTAL)
        if comm.gpu is not None:
            with self.refused("in a GPU's memory"):
                numpy.asarray(buffer)

    def test_the_examples_of_the_manual_run(self):
        blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
        (example,) = (block for block in blocks if "torch" in block)
        exec(example, {})  # noqa: S102


@needs_gpu
class HostArraysBesideAGpu(Case):
    def test_numpy(self):
        self.same(comm.all_reduce(numpy.full(5, rank + 1)), TOTAL)
        with comm.split(0, -rank) as child:
            self.assertEqual((child.gpu, child.rank), (comm.gpu, size - 1 - rank))
            self.same(child.broadcast(numpy.array([rank])), size - 1)

    @needs_torch
    def test_pinned_tensors(self):
        self.same(comm.all_reduce(torch.full((5,), rank + 1).pin_memory()), TOTAL)


class OnStreams:
    """The input is written late, behind a busy kernel, on a stream that nothing else waits for."""

    def late_input(self):
        x = self.zeros()
        self.finish()
        comm.barrier()
        self.busy()
        x += rank + 1
        return x

    def test_the_current_stream_is_the_default(self):
        with self.using(self.stream()):
            self.same(self.to_host(comm.all_reduce(self.late_input())), TOTAL)

    def test_a_given_stream_waits_for_the_current_one(self):
        other = self.stream()
        for stream in (other, self.handle(other)):
            with self.using(self.stream()):
                out = self.zeros()
                x = self.late_input()
                comm.all_reduce(x, out, stream=stream)
            with self.using(other):
                self.same(self.to_host(out), TOTAL)

    def test_a_group_with_host_and_gpu_arrays(self):
        x, out, host = self.zeros() + rank, self.zeros(), numpy.full(3, rank + 1)
        with tutti.group():
            comm.send(x, (rank + 1) % size)
            comm.recv(out, (rank - 1) % size)
            comm.all_reduce(host)
        comm.barrier(stream=0)
        comm.synchronize()
        self.same(self.to_host(out), (rank - 1) % size)
        self.same(host, TOTAL)

    def test_a_graph_replays_the_call(self):
        x = self.zeros()
        self.finish()
        replay = self.capture(lambda: comm.all_reduce(x))
        for value in (1, 2):
            x[:] = value * (rank + 1)
            replay()
            self.same(self.to_host(x), value * TOTAL)

    def test_arrays_in_the_wrong_place(self):
        with self.refused("different devices"):
            comm.all_reduce(self.zeros(), numpy.zeros(1000, "float32"))
        with tutti.Communicator(tutti.create_id(), 0, 1, device="cpu") as host, self.refused("has no GPU"):
            host.all_reduce(self.zeros())


@needs_gpu
@needs_torch
class TorchStreams(OnStreams, Case):
    def zeros(self):
        return torch.zeros(1000, device=comm.device)

    def to_host(self, x):
        return x.cpu()

    def stream(self):
        return torch.cuda.Stream()

    def handle(self, stream):
        return stream.cuda_stream

    def using(self, stream):
        return torch.cuda.stream(stream)

    def busy(self):
        torch.cuda._sleep(BUSY_CYCLES)

    def finish(self):
        torch.cuda.synchronize()

    def capture(self, call):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            call()
        return graph.replay


@needs_gpu
@unittest.skipUnless(cupy, "CuPy is not installed, or there is no GPU")
class CupyStreams(OnStreams, Case):
    def zeros(self):
        return cupy.zeros(1000, "float32")

    def to_host(self, x):
        return x.get()

    def stream(self):
        return cupy.cuda.Stream(non_blocking=True)

    def handle(self, stream):
        return stream.ptr

    def using(self, stream):
        return stream

    def busy(self):
        loop = f"for (long long start = clock64(); clock64() - start < {BUSY_CYCLES};);"
        cupy.RawKernel(f'extern "C" __global__ void busy() {{ {loop} }}', "busy")((1,), (1,), ())

    def finish(self):
        cupy.cuda.Device().synchronize()

    def capture(self, call):
        with self.stream() as stream:
            stream.begin_capture()
            call()
            return stream.end_capture().launch

    def test_views_and_strides(self):
        whole = cupy.ones((4, 3), "float16")
        comm.all_reduce(whole[1:3])
        self.same(whole.get()[:, 0], [1, size, size, 1])
        with self.refused("strided"):
            comm.all_reduce(whole.T)

    def test_the_example_of_a_kernel_runs(self):
        self.same(runpy.run_path(ROOT / "examples/kernels/ring.py")["received"][0].get(), 2 * ((rank - 1) % size))

    def test_ctrl_c_ends_a_wait_for_the_gpu(self):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        child, x = comm.split(0), self.zeros()
        if rank == 0:
            child.all_reduce(x)
            with self.assertRaises(KeyboardInterrupt):
                threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
                child.synchronize()
            self.assertTrue(numpy.isnan(x.get()).all())
            with self.assertRaises(tutti.AbortedError):
                child.synchronize()
        comm.barrier()
        child.close()

    def test_closing_raises_a_failure_that_no_call_has(self):
        with self.assertRaises(tutti.MismatchError), comm.split(0) as child:
            child.all_reduce(self.zeros()[: 10 + rank])


if __name__ == "__main__":
    main()
