"""RandAR's arithmetic, waits for the device, sampling and memory vs. the original's method.

The arithmetic is that of RandAR-L's forward and backward pass, counted operator by operator, with causal attention as
half of a full one. The original's count includes recomputing every block, as its presets do; without that it is 1,039.
Host waits are the calls of a step that need a tensor's value on the host.

The other rows use RandAR-L cut to width 256 and 6 layers, with its 256 cells and 16,384 codes. Sampling is guided, and
compares this project's sampler at 88 and at 256 steps. Fewer steps read the weights less often but need the same
arithmetic, so on a CPU the gain shrinks as the batch grows. Times are medians of 3 turns, and on a CPU they are
processor time on one thread. The loss's memory is the CPU allocator's peak for 32 samples, vs. plain cross-entropy.
"""

import dataclasses

import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

from benchmarks._timing import fastest_precision, medians
from benchmarks.randar_step import LARGE, engine_settings
from genk8s_trainers.distributed.world import pick_device
from genk8s_trainers.families.randar import FAMILY
from genk8s_trainers.families.randar.generation import generate
from genk8s_trainers.families.randar.loss import linear_cross_entropy
from genk8s_trainers.families.randar.model import Transformer
from tests.support.stepping import host_waits, stepping

TIMED = dataclasses.replace(LARGE.model, dim=256, n_layer=6, n_head=4)
BATCH, LOSS_BATCH = 4, 32
ORIGINAL_GFLOP, ORIGINAL_WAITS = 1369, 174


def gflop():
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        Transformer(LARGE.model)(torch.zeros(1, 256, dtype=torch.long), torch.zeros(1, dtype=torch.long)).backward()
    # Only attention multiplies batches of matrices, and its kernels skip the masked half.
    return (counter.get_total_flops() - counter.get_flop_counts()["Global"][torch.ops.aten.bmm] / 2) / 1e9


def peak_mib(loss):
    features = torch.randn(LOSS_BATCH * 256, TIMED.dim, requires_grad=True)
    weight = torch.randn(TIMED.vocab_size, TIMED.dim, requires_grad=True)
    targets = torch.randint(TIMED.vocab_size, (len(features),))
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        loss(features, weight, targets).backward()
    held = peak = 0
    for event in sorted(profiled.profiler.kineto_results.events(), key=lambda event: event.start_ns()):
        if event.name() == "[memory]":
            held += event.nbytes()
            peak = max(peak, held)
    return peak / 2**20


def measure(folder):
    device = pick_device("auto")
    yield "RandAR-L, GFLOP a sample and update", f"{gflop():,.0f} (the original: {ORIGINAL_GFLOP:,})"

    settings = engine_settings(folder / "codes", TIMED, BATCH, fastest_precision(device))
    with stepping(folder / "run", "randar", FAMILY.main_preset, *settings) as (_, step):
        yield "Host waits in a step", f"{len(host_waits(step))} (the original: {ORIGINAL_WAITS})"

    model, labels = Transformer(TIMED).to(device).eval(), torch.randint(TIMED.num_classes, (BATCH,), device=device)

    def sampler(steps, count):
        settings = dataclasses.replace(LARGE.sample, steps=steps)
        return torch.no_grad()(lambda: generate(model, settings, labels[:count]))

    for count in (1, BATCH):
        few, many = medians([sampler(88, count), sampler(256, count)], 3)
        figure = f"{few:.2f} s vs. {many:.2f} s in 256 ({many / few:.2f}x faster)"
        yield f"Sampling a batch of {count} in 88 steps", figure

    ours = peak_mib(linear_cross_entropy)
    usual = peak_mib(lambda features, weight, targets: F.cross_entropy(features @ weight.T, targets))
    logits = f"all the logits are {LOSS_BATCH * 256 * TIMED.vocab_size * 4 / 2**20:,.0f} MiB"
    yield "Peak memory of the loss", f"{ours:,.0f} MiB vs. {usual:,.0f} MiB ({ours / usual:.2f}x; {logits})"
