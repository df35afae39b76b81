"""RandAR's training step vs. the original's method, at equal precision, with and without compilation.

The baseline is not the original's code. It is this project's blocks, trained as the original trains them: the output
layer runs on all 513 tokens, and the loss on all logits at once. Both sides clip, and use fused AdamW. Both compute in
bf16 where the hardware has it, and otherwise in float32. The original's presets recompute every block in the backward
pass to save memory. That can be turned off, so only the last row has it on.

The model is RandAR-L cut to width 384, 2 layers and 512 codes, which keeps the output layer's share of the weights.
A step has 2 samples. There are 7 turns in shuffled order, after one to compile and warm up. On a CPU the time is
processor time on one thread.
"""

import dataclasses
import functools
import logging

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks._timing import compile_for_one_thread, fastest_precision, timed_turns
from benchmarks._turns import comparison
from genk8s_trainers.distributed.world import pick_device
from genk8s_trainers.engine.precision import autocast
from genk8s_trainers.families.randar import FAMILY
from genk8s_trainers.families.randar.model import Transformer
from tests.support.stepping import stepping

LARGE = FAMILY.resolve("randar_l_0.3b_llamagen")
TIMED = dataclasses.replace(LARGE.model, dim=384, n_layer=2, n_head=6, vocab_size=512)
BATCH, TURNS = 2, 7


def engine_settings(folder, sizes, batch, precision):
    """Settings for a model of these sizes, on random codes that are written to `folder` in the original's layout."""
    # These codes have no tokenizer, of which the family would warn each time.
    logging.disable(logging.WARNING)
    for label in range(2):
        (folder / str(label)).mkdir(parents=True)
        for number in range(batch):
            codes = torch.randint(sizes.vocab_size, (1, 2, sizes.block_size)).numpy()
            np.save(folder / str(label) / f"{number}.npy", codes)
    settings = [f"model.{key}={getattr(sizes, key)}" for key in ("dim", "n_layer", "n_head", "vocab_size")]
    settings += [f"train.{key}={batch}" for key in ("global_batch", "micro_batch")]
    return [*settings, f"data.path={folder}", "data.workers=0", f"train.precision={precision}"]


def baseline_loss(model, codes, labels):
    order = model.draw_order(len(codes))
    targets = codes.gather(1, order)
    embedded = model.embed(labels, model.rotations[order], model.tok_dropout(model.tok_embeddings(targets)))
    logits = model.output(model.norm(model.transform(*embedded)))
    return F.cross_entropy(logits[:, 1::2].flatten(0, 1), targets.flatten())


def baseline(device, precision, *, is_compiled=False, recomputes=False):
    """Returns a function that makes one update."""
    model = Transformer(dataclasses.replace(TIMED, grad_checkpointing=recomputes)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), LARGE.optim.lr, fused=True)
    codes = torch.randint(TIMED.vocab_size, (BATCH, TIMED.block_size), device=device)
    labels = torch.randint(TIMED.num_classes, (BATCH,), device=device)
    loss_of = torch.compile(baseline_loss) if is_compiled else baseline_loss

    def step():
        optimizer.zero_grad()
        with autocast(device, precision):
            loss = loss_of(model, codes, labels)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), LARGE.optim.clip_norm, foreach=True)
        optimizer.step()

    return step


def measure(folder):
    compile_for_one_thread()
    device = pick_device("auto")
    precision = fastest_precision(device)
    settings = [*engine_settings(folder / "codes", TIMED, BATCH, precision), "schedule.name=constant"]
    theirs = functools.partial(baseline, device, precision)
    with (
        stepping(folder / "eager", "randar", FAMILY.main_preset, *settings) as (_, eager),
        stepping(folder / "compiled", "randar", FAMILY.main_preset, *settings, "train.compile=true") as (_, compiled),
    ):
        steps = [eager, compiled, theirs(), theirs(is_compiled=True), theirs(recomputes=True)]
        our_eager, our_compiled, their_eager, their_compiled, their_presets = timed_turns(steps, TURNS)
    for label, *seconds in (
        ("Both compiled", our_compiled, their_compiled),
        ("Neither compiled", our_eager, their_eager),
        ("Neither compiled, and the baseline recomputes", our_eager, their_presets),
    ):
        _, own, other, ratio = comparison(label, *seconds)
        yield label, f"{own} in {precision}", f"{other} in {precision}", ratio
