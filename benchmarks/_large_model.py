"""A model of 201 million parameters, as a task and in a bare FSDP2 loop: `python -m benchmarks._large_model STEPS`."""

import dataclasses
import os
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from genk8s_trainers.config import Config, setting
from genk8s_trainers.distributed.torch_setup import configure_torch
from genk8s_trainers.engine.task import Task

PROCS, BLOCKS, WIDTH, ROWS = 4, 24, 1024, 16


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, hidden):
        return hidden + self.down(nn.functional.gelu(self.up(self.norm(hidden))))


class Stack(nn.Sequential):
    def __init__(self, width):
        super().__init__(*(Block(width) for _ in range(BLOCKS)))

    def forward(self, rows):
        return super().forward(rows).square().mean()


@dataclasses.dataclass
class LargeConfig(Config):
    width: int = setting(WIDTH, "Of a block's input.")


class Large(Task[LargeConfig]):
    def load_data(self):
        return list(torch.randn(1024, self.config.width))

    def build_model(self):
        return Stack(self.config.width)


def _bare_loop(rank, steps, meeting):
    configure_torch(Config().train, PROCS)
    dist.init_process_group("gloo", init_method=f"file://{meeting}/store", rank=rank, world_size=PROCS)
    model, rows = Stack(WIDTH), torch.randn(ROWS, WIDTH)
    for part in (*model, model):
        fully_shard(part)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, weight_decay=0, fused=True)
    if rank == 0:
        print(f"Rank 0 of {PROCS} trains", flush=True)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        model(rows).backward()
        optimizer.step()
        if rank == 0:
            print(f"step {step}/{steps} at {time.time()}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    # Its gloo threads get the policy that genk8s gives its own.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(_bare_loop, (int(sys.argv[1]), folder), PROCS, start_method="fork")
