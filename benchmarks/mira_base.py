"""One training step of MIRA's `base` on one object.

Four views of 128x128 with 128 samples a ray, and 8-bit Adam; in fp16 on a GPU, and in float32 on a CPU. The encoder
is a ViT-B/16 with made-up weights, and LPIPS is left out. Memory is the process's peak, or on a GPU the allocator's.
"""

import resource

import numpy as np
import torch
import transformers

from benchmarks._timing import seconds
from genk8s_trainers.distributed.world import pick_device
from genk8s_trainers.engine.batches import on_device
from genk8s_trainers.engine.gradients import forward
from genk8s_trainers.families.mira import FAMILY
from tests.support.updating import configured_updater


def measure(folder):
    transformers.logging.disable_progress_bar()
    transformers.ViTModel(transformers.ViTConfig(), add_pooling_layer=False).save_pretrained(folder / "vit")
    device = pick_device("auto")
    data = "data.builtin=balls", "data.builtin_count=2", "data.views_per_object=4"
    precision = "fp16" if device.type == "cuda" else "fp32"
    settings = f"encoder.name={folder / 'vit'}", "loss.lpips_weight=0", f"train.precision={precision}"
    config = FAMILY.resolve("base", None, [*data, *settings])
    task = FAMILY.load_task()(config, {})
    model = task.build_model().to(device).train()
    updater = configured_updater(model, task.decays, config)
    batch = on_device(task.load_data().batch(np.arange(1), np.random.default_rng(0)), device)

    def step():
        forward(model, batch, precision, device)["loss"].backward()
        assert updater.apply(0, 1.0) > 0

    yield "Time", f"{seconds(step, device):.3g} s"
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.cuda.max_memory_allocated() if device.type == "cuda" else peak
    yield "Peak memory", f"{peak / 1e9:.1f} GB"
