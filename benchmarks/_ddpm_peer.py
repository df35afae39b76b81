"""examples/ddpm.py under Accelerate: `python -m benchmarks._ddpm_peer PROCS STEPS OUT`."""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from diffusers.optimization import get_cosine_schedule_with_warmup

from benchmarks._peers import DDP_OPTIONS, LOG_EVERY, SAVE_EVERY, fork_ranks, join, report_step
from examples.ddpm import Denoiser, Digits
from genk8s_trainers.distributed.torch_setup import configure_torch
from genk8s_trainers.family import find_family
from tests.support.programs import ROOT

FAMILY = f"{ROOT}/examples/ddpm.py:Ddpm"


def train(rank, procs, steps, out):
    config = find_family(FAMILY).resolve("demo")
    device = join(rank, procs, config)
    options = [DistributedDataParallelKwargs(**DDP_OPTIONS)]
    accelerator = Accelerator(cpu=device.type == "cpu", kwargs_handlers=options)
    configure_torch(config.train, procs)
    model = Denoiser().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), config.optim.lr, weight_decay=0, fused=True)
    schedule = get_cosine_schedule_with_warmup(optimizer, config.schedule.warmup_steps, steps)
    loader = torch.utils.data.DataLoader(Digits(), config.train.global_batch // procs, shuffle=True, drop_last=True)
    # One fused call is the quickest way to average the weights.
    weights = [parameter.detach() for parameter in model.parameters()]
    averages = [weight.clone() for weight in weights]
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    assert accelerator.num_processes == procs
    batches = (batch for _ in range(steps) for batch in loader)
    for step, batch in zip(range(1, steps + 1), batches, strict=False):
        optimizer.zero_grad()
        accelerator.backward(loss := model(*batch))
        accelerator.clip_grad_norm_(model.parameters(), config.optim.clip_norm)
        optimizer.step()
        schedule.step()
        torch._foreach_lerp_(averages, weights, 1 - config.ema.decay)
        if step % LOG_EVERY == 0:
            accelerator.reduce(loss.detach(), "mean").item()
        if step % SAVE_EVERY == 0:
            accelerator.save_state(out / f"step-{step}")
            accelerator.save(averages, out / f"step-{step}/averages.pt")
        report_step(rank, step, steps, device)
    accelerator.end_training()


if __name__ == "__main__":
    procs, steps, out = sys.argv[1:]
    fork_ranks(train, int(procs), int(procs), int(steps), Path(out))
