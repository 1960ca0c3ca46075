"""Trains with DDP on Tutti, on GPUs if there are any: torchrun --nproc-per-node 4 torch_ddp.py"""

import os

import torch
import torch.distributed as dist
import tutti.torch  # noqa: F401

device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
dist.init_process_group("tutti")

model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1, device=device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
torch.manual_seed(dist.get_rank())
for _ in range(100):
    x = torch.randn(32, 8, device=device)
    loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

assert loss.item() < 1e-6
print(f"rank {dist.get_rank()} of {dist.get_world_size()}: the loss is {loss.item():.1e}")
dist.destroy_process_group()
