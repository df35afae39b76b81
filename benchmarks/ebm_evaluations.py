"""Evaluations of the network for one image of `ebm` vs. the original's sampling script.

A hook counts the passes of a small UNet that draws a product of two labels with `blender64`'s sampling settings: 100
levels, with MCMC at 49 of them. A pass covers both labels and the branch without one. The original's figures follow
from its script, which also draws one image at a time; here a pass serves the whole batch.
"""

import dataclasses

import torch

from genk8s_trainers.families.ebm import FAMILY
from genk8s_trainers.families.ebm.task import EbmTask

ORIGINAL = {"reverse": 100, "ula": 1080, "mala": 1129, "uhmc": 2060, "hmc": 2550}
MOST_FOR_HMC = 1619


def measure(folder):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    full, small = FAMILY.resolve("blender64"), FAMILY.resolve("tiny", None, ["model.channel_mult=1"])
    config = dataclasses.replace(small, diffusion=full.diffusion, sample=full.sample)
    task = EbmTask(config, EbmTask.derive(config))
    model, passes = task.build_model().eval(), []
    model.network.register_forward_hook(lambda *_: passes.append(None))
    for sampler, theirs in ORIGINAL.items():
        passes.clear()
        with torch.no_grad():
            list(task.sampler(model, labels=["rows", "checks"], sampler=sampler).pixels(range(1)))
        yield f"`{sampler}`", f"{len(passes):,} vs. {theirs:,} ({len(passes) / theirs:.2f}x)"
        assert sampler != "hmc" or len(passes) <= MOST_FOR_HMC
