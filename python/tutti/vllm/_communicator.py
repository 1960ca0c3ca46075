"""vLLM's communicator for GPUs, with Tutti's all-reduce in tensor-parallel groups."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator
from vllm.logger import init_logger

from .._communicator import Communicator, create_id


class TuttiCommunicator(CudaCommunicator):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.tutti: Communicator | None = None
        if self.unique_name.partition(":")[0] == "tp":
            rank, name = self.rank_in_group, self.unique_name
            id = [create_id() if rank == 0 else b""]
            dist.broadcast_object_list(id, src=self.ranks[0], group=self.cpu_group)
            self.tutti = Communicator(id[0], rank, self.world_size, device=self.device, name=name)
            init_logger("vllm.tutti").info("Tutti runs the all-reduce of group %s", name)

    def all_reduce(self, input_: torch.Tensor) -> torch.Tensor:
        if self.tutti is None:
            return super().all_reduce(input_)
        x = input_.contiguous()
        return self.tutti.all_reduce(x, torch.empty_like(x))

    def destroy(self) -> None:
        super().destroy()
        if self.tutti is not None:
            self.tutti.close()
