"""The peers of the benchmark `step`, one after the other under torchrun."""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from genk8s_trainers.engine.machine import configure_torch
from genk8s_trainers.engine.world import pick_device
from genk8s_trainers.families.randar import FAMILY
from genk8s_trainers.families.randar.config import ModelConfig
from genk8s_trainers.families.randar.model import Transformer

BATCH, STEPS, WARM_UP, LOG_EVERY, SAVE_EVERY = 64, 50, 10, 10, 20
CODES, CELLS, CLASSES = 128, 49, 10
CONFIG = FAMILY.resolve("demo")


def build():
    sizes = {"vocab_size": CODES, "block_size": CELLS, "num_classes": CLASSES}
    return Transformer(ModelConfig(**vars(CONFIG.model) | sizes))


def optimizer_of(model):
    return torch.optim.AdamW(model.parameters(), 1e-3, fused=True)


def bare(batches, device, folder, finish_step):
    model = build().to(device)
    optimizer = optimizer_of(model)
    if dist.get_world_size() > 1:
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    for batch in batches:
        optimizer.zero_grad()
        model(*(tensor.to(device) for tensor in batch)).backward()
        optimizer.step()
        finish_step()


def under_accelerate(batches, device, folder, finish_step):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=device.type == "cpu", log_with="tensorboard", project_dir=folder)
    # It chooses threads of its own.
    configure_torch(CONFIG.train, dist.get_world_size())
    accelerator.init_trackers("peer")
    model = build().to(device)
    model, optimizer = accelerator.prepare(model, optimizer_of(model))
    assert isinstance(model, DistributedDataParallel) or dist.get_world_size() == 1
    for step, batch in enumerate(batches, 1):
        optimizer.zero_grad()
        accelerator.backward(loss := model(*(tensor.to(device) for tensor in batch)))
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if step % LOG_EVERY == 0:
            accelerator.log({"loss": accelerator.reduce(loss.detach(), "mean").item()}, step)
        if step % SAVE_EVERY == 0:
            accelerator.save_state(folder / f"accelerate-{step}")
        finish_step()


def under_lightning(batches, device, folder, finish_step):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = build()

        def training_step(self, batch):
            self.log("loss", loss := self.model(*batch), sync_dist=True)
            return loss

        def configure_optimizers(self):
            return optimizer_of(self)

        def on_train_batch_end(self, *_):
            finish_step()

    trainer = lightning.Trainer(
        accelerator=device.type,
        devices=dist.get_world_size(),
        max_epochs=1,
        gradient_clip_val=1.0,
        log_every_n_steps=LOG_EVERY,
        callbacks=[ModelCheckpoint(folder, every_n_train_steps=SAVE_EVERY)],
        default_root_dir=folder,
        enable_progress_bar=False,
        use_distributed_sampler=False,
    )
    configure_torch(CONFIG.train, dist.get_world_size())
    trainer.fit(Module(), torch.utils.data.DataLoader(batches, batch_size=None))


def step_seconds(train, batches, device, folder):
    times = []

    def finish_step():
        if device.type == "cuda" and len(times) + 1 in (WARM_UP, STEPS):
            torch.cuda.synchronize()
        times.append(time.perf_counter())

    configure_torch(CONFIG.train, dist.get_world_size())
    train(batches, device, folder, finish_step)
    return (times[STEPS - 1] - times[WARM_UP - 1]) / (STEPS - WARM_UP)


def main(folder):
    device = pick_device("auto", int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    size, is_first = BATCH // dist.get_world_size(), dist.get_rank() == 0
    batches = [(torch.randint(CODES, (size, CELLS)), torch.randint(CLASSES, (size,))) for _ in range(STEPS)]
    peers = {"a bare loop": bare, "Accelerate": under_accelerate, "Lightning": under_lightning}
    seconds = {name: step_seconds(train, batches, device, folder) for name, train in peers.items()}
    if is_first:
        (folder / "seconds.json").write_text(json.dumps(seconds))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
