"""A peer in the benchmark `step`: `python -m benchmarks._peers PEER PROCS WORKLOAD OUT`.

It forks its own ranks, as genk8s's launcher does, so it does not pay for torchrun's agent.
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from genk8s_trainers.distributed.torch_setup import configure_torch
from genk8s_trainers.distributed.world import pick_device
from genk8s_trainers.families.randar import FAMILY
from genk8s_trainers.families.randar.config import ModelConfig
from genk8s_trainers.families.randar.model import Transformer
from tests.support.programs import free_port

LOG_EVERY, SAVE_EVERY = 10, 20
CONFIG = FAMILY.resolve("demo")
# Each of these saves work in every step.
DDP_OPTIONS = {"gradient_as_bucket_view": True, "broadcast_buffers": False}


def world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


def optimizer_of(model):
    optim, parameters = CONFIG.optim, list(model.parameters())
    groups = [
        {"params": [parameter for parameter in parameters if parameter.ndim >= 2], "weight_decay": optim.weight_decay},
        {"params": [parameter for parameter in parameters if parameter.ndim < 2], "weight_decay": 0},
    ]
    return torch.optim.AdamW(groups, optim.lr, (optim.beta1, optim.beta2), optim.eps, fused=True)


def bare(model, batches, device, out, finish_step):
    optimizer = optimizer_of(model)
    if world_size() > 1:
        model = DistributedDataParallel(model, **DDP_OPTIONS)
    for step, batch in enumerate(batches, 1):
        optimizer.zero_grad()
        model(*(tensor.to(device) for tensor in batch)).backward()
        optimizer.step()
        finish_step(step)


def under_accelerate(model, batches, device, out, finish_step):
    from accelerate import Accelerator, DistributedDataParallelKwargs

    options = [DistributedDataParallelKwargs(**DDP_OPTIONS)]
    accelerator = Accelerator(
        cpu=device.type == "cpu", log_with="tensorboard", project_dir=out, kwargs_handlers=options
    )
    # Accelerate has just chosen a number of threads of its own.
    configure_torch(CONFIG.train, world_size())
    accelerator.init_trackers("peer")
    model, optimizer = accelerator.prepare(model, optimizer_of(model))
    assert isinstance(model, DistributedDataParallel) or world_size() == 1
    for step, batch in enumerate(batches, 1):
        optimizer.zero_grad()
        accelerator.backward(loss := model(*(tensor.to(device) for tensor in batch)))
        accelerator.clip_grad_norm_(model.parameters(), CONFIG.optim.clip_norm)
        optimizer.step()
        if step % LOG_EVERY == 0:
            accelerator.log({"loss": accelerator.reduce(loss.detach(), "mean").item()}, step)
        if step % SAVE_EVERY == 0:
            accelerator.save_state(out / f"step-{step}")
        finish_step(step)


def under_lightning(model, batches, device, out, finish_step):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.strategies import DDPStrategy

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch, index):
            loss = self.model(*batch)
            if (index + 1) % LOG_EVERY == 0:
                self.log("loss", loss, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return optimizer_of(self)

        def on_train_batch_end(self, *_):
            finish_step(self.global_step)

    trainer = lightning.Trainer(
        accelerator=device.type,
        devices=world_size(),
        strategy=DDPStrategy(**DDP_OPTIONS) if world_size() > 1 else "auto",
        max_epochs=1,
        gradient_clip_val=CONFIG.optim.clip_norm,
        log_every_n_steps=LOG_EVERY,
        callbacks=[ModelCheckpoint(out, every_n_train_steps=SAVE_EVERY)],
        default_root_dir=out,
        enable_progress_bar=False,
        use_distributed_sampler=False,
    )
    configure_torch(CONFIG.train, world_size())
    trainer.fit(Module(), torch.utils.data.DataLoader(batches, batch_size=None))


PEERS = {"a bare loop": bare, "Accelerate": under_accelerate, "Lightning": under_lightning}


def join(rank, procs, config):
    """Set this rank up as genk8s would, and return its device."""
    device = pick_device("auto", rank)
    configure_torch(config.train, procs)
    if procs > 1:
        os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)))
        os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(procs)))
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return device


def report_step(rank, step, steps, device):
    """The benchmark follows all contenders by the same words, so these lines begin as those of genk8s do."""
    if rank == 0 and step == 1:
        print(f"Rank 0 of {world_size()} trains.", flush=True)
    if rank == 0 and step % LOG_EVERY == 0:
        if device.type == "cuda":
            torch.cuda.synchronize()
        print(f"step {step}/{steps} at {time.time()}", flush=True)


def fork_ranks(function, procs, *arguments):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()), GLOO_SOCKET_IFNAME="lo")
    if procs > 1:
        # Their gloo threads get the policy that genk8s gives its own, which saves them a few milliseconds a step.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    torch.multiprocessing.start_processes(function, arguments, nprocs=procs, start_method="fork")


def train(rank, peer, procs, workload_file, out):
    device = join(rank, procs, CONFIG)
    workload = torch.load(workload_file, weights_only=True)
    model = Transformer(ModelConfig(**workload["sizes"]))
    model.load_state_dict(workload["weights"])
    batches = [[tensor.chunk(procs)[rank] for tensor in batch] for batch in workload["batches"]]
    PEERS[peer](model.to(device), batches, device, out, lambda step: report_step(rank, step, len(batches), device))
    if procs > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    peer, procs, workload_file, out = sys.argv[1:]
    fork_ranks(train, int(procs), peer, int(procs), workload_file, Path(out))
