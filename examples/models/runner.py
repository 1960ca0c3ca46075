"""What decode.py and moe.py share: flags, CUDA graphs, the comparison with one process, and timing."""

from __future__ import annotations

import argparse
import os
import statistics
import time
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
import tutti.torch  # noqa: F401
from torch import Tensor

Step = Callable[[], Sequence[Tensor]]

ON_GPU = os.environ.get("TUTTI_DEVICE") != "cpu" and torch.cuda.is_available()
PLAIN_BACKEND = "nccl" if ON_GPU else "gloo"


def start(description: str | None, **sizes: int) -> argparse.Namespace:
    """Reads the flags, with one for each size, and joins the ranks. New tensors are then on this rank's device."""
    parser = argparse.ArgumentParser(description=description)
    for name, default in sizes.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=positive, default=default, help=f"default: {default}")
    parser.add_argument("--compile", nargs="?", const="inductor", metavar="BACKEND", help="use torch.compile")
    parser.add_argument("--no-graph", action="store_true", help="on GPUs, do not capture the step in a CUDA graph")
    parser.add_argument(
        "--time", type=positive, nargs="?", const=20, metavar="STEPS", help="time beside plain collectives"
    )
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="of the timed steps")
    flags = parser.parse_args()
    flags.dtype = getattr(torch, flags.dtype or ("bfloat16" if ON_GPU else "float32"))
    if ON_GPU:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("tutti")
    flags.plain_group = dist.new_group(backend=PLAIN_BACKEND) if flags.time else None
    if ON_GPU:
        torch.set_default_device("cuda")
    return flags


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def require_multiple(flag: str, value: int, of: int) -> None:
    if value % of:
        raise SystemExit(f"--{flag} is {value}, but it must be a multiple of {of}")


def report(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def compiled(function: Callable[..., Tensor], flags: argparse.Namespace) -> Callable[..., Tensor]:
    return torch.compile(function, fullgraph=True, dynamic=False, backend=flags.compile) if flags.compile else function


def captured(step: Step, state: Sequence[Tensor], flags: argparse.Namespace) -> Step:
    """On a GPU, the step as the replay of a graph. The runs before the capture leave `state` as it was."""
    if not ON_GPU or flags.no_graph:
        return step
    saved, stream, graph = [tensor.detach().clone() for tensor in state], torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        outputs = step()
    for tensor, values in zip(state, saved):
        tensor.detach().copy_(values)

    # A graph does not keep its inputs alive, and the step does.
    def replay(keep: Step = step) -> Sequence[Tensor]:
        graph.replay()
        return outputs

    return replay


def compare(name: str, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Each pair is a tensor of the parallel model and that of one process, in float32."""
    errors = [(found - wanted).norm() / wanted.norm().clamp(min=1e-30) for found, wanted in pairs]
    error = torch.stack(errors).max().item()
    if not error < 1e-3:
        raise SystemExit(f"{name}: rank {dist.get_rank()} differs from one process by {error:.1e}")
    report(f"{name}: equal to one process, with a relative error of {error:.1e}")


def time_steps(steps: dict[str, Step], count: int) -> None:
    """The forms take turns. A round takes as long as its slowest rank, and the median round counts."""
    rounds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(5):
        for name, step in steps.items():
            step()
            dist.barrier()
            begin = time.perf_counter()
            for _ in range(count):
                step()
            if ON_GPU:
                torch.cuda.synchronize()
            seconds = torch.tensor(time.perf_counter() - begin, device="cpu")
            dist.all_reduce(seconds, dist.ReduceOp.MAX)
            rounds[name].append(seconds.item() / count * 1e6)
    ours, plain, alone = (statistics.median(rounds[name]) for name in ("tutti", "plain", "alone"))
    report(f"without communication: {alone:.1f} us a step")
    report(f"{PLAIN_BACKEND}: {plain:.1f} us a step, of which communication is {1 - alone / plain:.0%}")
    report(f"tutti: {ours:.1f} us a step, {plain / ours:.2f} times as fast")


def run(flags: argparse.Namespace, check: Callable[[str], None], build: Callable[[str, torch.dtype], Step]) -> None:
    """A model has three forms: on Tutti's operators, on plain collectives, and alone, with no communication."""
    check("tutti")
    if flags.time:
        check("plain")
        time_steps({form: build(form, flags.dtype) for form in ("tutti", "plain", "alone")}, flags.time)
    dist.barrier()
    dist.destroy_process_group()
