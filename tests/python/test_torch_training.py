"""Each of PyTorch's ways to train in parallel, on the back end "tutti", against one process on the whole batch."""

from torch_ranks import DEVICE, on_ranks  # isort: skip

import copy

import torch
import torch._dynamo  # the optimizers would import it on every rank
import torch.distributed as dist
from harness import Case, main
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

WIDTH, BATCH = 128, 16


def perceptron():
    torch.manual_seed(1)
    return nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(WIDTH, WIDTH), nn.Tanh()))).to(DEVICE)


def batch(step, *shape):
    return torch.randn(BATCH, *shape or (WIDTH,), generator=torch.Generator().manual_seed(step)).to(DEVICE)


def train(model, inputs, scale=1):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, foreach=False)
    for step in range(3):
        optimizer.zero_grad()
        ((model(inputs(step)) - 1).square().mean() * scale).backward()
        optimizer.step()
    return [(x.full_tensor() if isinstance(x, DTensor) else x).detach() for x in model.parameters()]


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)


class Training(Case):
    @on_ranks(2)
    def test_ddp(self, rank, size):
        for hook in (None, allreduce_hook):
            model = DistributedDataParallel(perceptron(), bucket_cap_mb=0.1, find_unused_parameters=hook is None)
            if hook:
                model.register_comm_hook(None, hook)
            close(train(model, lambda step: batch(step).chunk(size)[rank]), train(perceptron(), batch))

    @on_ranks(2)
    def test_ddp_with_channels_last_sparse_gradients_and_uneven_inputs(self, rank, size):
        torch.manual_seed(1)
        torch.backends.cudnn.allow_tf32 = False
        convolution = nn.Conv2d(3, 4, 3, device=DEVICE).to(memory_format=torch.channels_last)
        embedding = nn.Embedding(10, 4, sparse=True, device=DEVICE)
        cases = (convolution, lambda step: batch(step, 3, 5, 5)), (embedding, lambda step: batch(step, 2).abs().long())
        for model, inputs in cases:
            expected = train(copy.deepcopy(model), inputs)
            close(train(DistributedDataParallel(model), lambda step, of=inputs: of(step).chunk(size)[rank]), expected)
        model = DistributedDataParallel(perceptron(), find_unused_parameters=True)
        with model.join():
            for _ in range(1 + rank):
                train(model, batch)
        dist.all_gather(weights := [model.module[0].weight.detach() * 0 for _ in range(size)], model.module[0].weight)
        self.assertTrue(torch.equal(*weights))

    @on_ranks(4)
    def test_fsdp2_alone_and_with_replicas(self, rank, size):
        for shape, names, factor in (((4,), ("shard",), 8), ((2, 2), ("replicate", "shard"), None)):
            mesh, model = init_device_mesh(DEVICE, shape, mesh_dim_names=names), perceptron()
            for part in (*model[::2], model):
                fully_shard(part, mesh=mesh)
                if factor:
                    part.set_gradient_divide_factor(factor)
            expected = train(perceptron(), batch, size / (factor or size))
            close(train(model, lambda step: batch(step).chunk(size)[rank]), expected)

    @on_ranks(2)
    def test_dtensor(self, rank, size):
        mesh = init_device_mesh(DEVICE, (size,))
        model = parallelize_module(perceptron(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
        close(train(model, batch), train(perceptron(), batch))
        x = distribute_tensor(batch(0)[:5], mesh, [Shard(0)]).redistribute(placements=[Shard(1)])
        close(x.redistribute(placements=[Replicate()]).to_local() + 0, batch(0)[:5])

    @on_ranks(4)
    def test_a_pipeline(self, rank, size):
        whole, part = perceptron(), perceptron()[2 * rank : 2 * rank + 2]
        stage = PipelineStage(part, rank, size, batch(0).device)
        schedule = Schedule1F1B(stage, n_microbatches=8, loss_fn=nn.functional.mse_loss)
        for step in range(2):
            whole.zero_grad()
            part.zero_grad()
            nn.functional.mse_loss(whole(batch(step)), batch(9)).backward()
            schedule.step(*[batch(step)][rank:], target=batch(9) if rank == size - 1 else None)
            close(part[0].weight.grad, whole[2 * rank].weight.grad)


if __name__ == "__main__":
    main()
