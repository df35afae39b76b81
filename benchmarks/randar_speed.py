"""RandAR's arithmetic, training, sampling, waits and memory, beside the original's way.

The arithmetic is that of RandAR-L's forward and backward pass, counted operator by operator, with causal attention as
half of a full one, as in the original's count. The timed model is RandAR-L cut to width 256 and 6 layers, with its 256
cells and 16,384 codes, at 4 samples a step. Ours is the engine's step with compilation, the fused optimiser and bf16
where the machine has it. The baseline is the same blocks in eager float32, with every block checkpointed, the head on
all 513 tokens and torch's default AdamW. Sampling is guided; fewer steps save reading the weights, not arithmetic, so
on a CPU the gain shrinks as the batch grows. Times are medians of turns, and on a CPU they are processor time on one
thread. Waits are the calls of a step that need a tensor's value on the host. The loss's memory is the CPU allocator's
peak for 32 samples.
"""

import dataclasses
import logging

import numpy as np
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

from benchmarks._timing import compile_for_one_thread, fastest_precision, medians
from genk8s_trainers.engine.world import pick_device
from genk8s_trainers.families.randar import FAMILY
from genk8s_trainers.families.randar.generation import generate
from genk8s_trainers.families.randar.loss import linear_cross_entropy
from genk8s_trainers.families.randar.model import Transformer
from tests.support.stepping import host_waits, stepping

LARGE = FAMILY.resolve("randar_l_0.3b_llamagen")
TIMED = dataclasses.replace(LARGE.model, dim=256, n_layer=6, n_head=4)
BATCH, LOSS_BATCH = 4, 32
ORIGINAL_GFLOP, ORIGINAL_WAITS = 1369, 174


def gflop():
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        Transformer(LARGE.model)(torch.zeros(1, 256, dtype=torch.long), torch.zeros(1, dtype=torch.long)).backward()
    # Only attention multiplies batches of matrices, and its kernels skip the masked half.
    return (counter.get_total_flops() - counter.get_flop_counts()["Global"][torch.ops.aten.bmm] / 2) / 1e9


def plain_step(model, optimizer, codes, labels):
    order = model.draw_order(len(codes))
    targets = codes.gather(1, order)
    embedded = model.embed(labels, model.rotations[order], model.tok_dropout(model.tok_embeddings(targets)))
    logits = model.output(model.norm(model.transform(*embedded)))
    optimizer.zero_grad()
    F.cross_entropy(logits[:, 1::2].flatten(0, 1), targets.flatten()).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()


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


def write_codes(folder):
    """Random codes in the original's layout."""
    for label in range(2):
        (folder / str(label)).mkdir(parents=True)
        for number in range(BATCH):
            codes = torch.randint(TIMED.vocab_size, (1, 2, 256)).numpy()
            np.save(folder / str(label) / f"{number}.npy", codes)
    return folder


def measure(folder):
    # These codes have no tokenizer, of which the family would warn each time.
    logging.disable(logging.WARNING)
    compile_for_one_thread()
    device = pick_device("auto")
    yield "RandAR-L, GFLOP a sample and update", f"{gflop():,.0f} (goal: 1,020; the original: {ORIGINAL_GFLOP:,})"

    plain = Transformer(dataclasses.replace(TIMED, grad_checkpointing=True)).to(device)
    optimizer = torch.optim.AdamW(plain.parameters(), 1e-4)
    codes, labels = (torch.randint(1000, shape, device=device) for shape in [(BATCH, 256), (BATCH,)])
    precision = fastest_precision(device)
    settings = [f"model.{key}={getattr(TIMED, key)}" for key in ("dim", "n_layer", "n_head")]
    settings += [f"train.{key}={BATCH}" for key in ("global_batch", "micro_batch")]
    settings += [f"data.path={write_codes(folder / 'codes')}", "data.workers=0", f"train.precision={precision}"]

    with stepping(folder / "eager", "randar", FAMILY.main_preset, *settings) as (_, step):
        yield "Host waits in a step", f"{len(host_waits(step))} (the original: {ORIGINAL_WAITS})"
    with stepping(folder / "fast", "randar", FAMILY.main_preset, *settings, "train.compile=true") as (_, step):
        ours, baseline = medians([step, lambda: plain_step(plain, optimizer, codes, labels)], 3)
    faster = f"{baseline / ours:.2f}x faster; goal: 1.5x"
    yield f"A training step, compiled, in {precision}", f"{ours:.3f} s beside {baseline:.3f} s ({faster})"

    def sampler(steps, count):
        settings = dataclasses.replace(LARGE.sample, steps=steps)
        return torch.no_grad()(lambda: generate(plain.eval(), settings, labels[:count]))

    for count in (1, BATCH):
        few, many = medians([sampler(88, count), sampler(256, count)], 3)
        figure = f"{few:.2f} s beside {many:.2f} s in 256 ({many / few:.2f}x faster; goal: 2x)"
        yield f"Sampling a batch of {count} in 88 steps", figure

    ours = peak_mib(linear_cross_entropy)
    usual = peak_mib(lambda features, weight, targets: F.cross_entropy(features @ weight.T, targets))
    logits = f"all the logits are {LOSS_BATCH * 256 * TIMED.vocab_size * 4 / 2**20:,.0f} MiB"
    yield "Peak memory of the loss", f"{ours:,.0f} MiB beside {usual:,.0f} MiB ({ours / usual:.2f}x; {logits})"
