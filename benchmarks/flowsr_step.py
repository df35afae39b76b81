"""One step of flowsr's smallest original preset at full size, and loading its crops.

The step is `ir_fm_ffhq` at batch 1 on a 256x256 crop, from new weights, with Adam and the average. Activations are the
bytes that autograd keeps for one such image. Crops come from eight 2040x1356 PNGs, the size of DIV2K's: from prepared
tiles in the page cache vs. decoding the file for each crop, as the original does.
"""

import numpy as np
import torch
from PIL import Image

from benchmarks._timing import medians, seconds
from genk8s_trainers.families.flowsr import FAMILY
from genk8s_trainers.families.flowsr.datasets import HELD_OUT_PHOTOS, bundled_photos, training_crops
from genk8s_trainers.families.flowsr.model import Flow
from tests.support.stepping import stepping

PRESET, IMAGES = "ir_fm_ffhq", 8
CPU = torch.device("cpu")


def activation_bytes(*overrides):
    kept = {}
    with torch.device("meta"):
        model = Flow(FAMILY.resolve(PRESET, None, overrides))
        weights = {id(parameter.untyped_storage()) for parameter in model.parameters()}

        def keep(tensor):
            kept[id(tensor.untyped_storage())] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            model(torch.empty(1, 256, 256, 3, dtype=torch.uint8))
    return sum(storage.nbytes() for key, storage in kept.items() if key not in weights)


def measure(folder):
    (folder / "photos").mkdir()
    photo, files = bundled_photos(HELD_OUT_PHOTOS)[0], [folder / f"photos/{number}.png" for number in range(IMAGES)]
    Image.fromarray(np.tile(photo, (3, 4, 1))[:1356, :2040]).save(files[0])
    for file in files[1:]:
        file.write_bytes(files[0].read_bytes())
    data = [f"data.path={folder / 'photos'}", "data.held_out=0", "data.resize_size=0", "data.workers=0"]

    crops, rng = training_crops(FAMILY.resolve(PRESET, None, data)), np.random.default_rng(0)
    ours, plain = medians(
        [
            lambda: crops.batch(rng.integers(len(crops), size=IMAGES), rng),
            lambda: [Image.open(file).crop((0, 0, 256, 256)) for file in files],
        ],
        rounds=3,
        device=CPU,
    )
    each = f"{ours / IMAGES * 1000:.2f} ms vs. {plain / IMAGES * 1000:.0f} ms"
    yield "A random crop", f"{each} ({plain / ours:.0f}x faster)"

    whole, recomputed = activation_bytes(), activation_bytes("model.use_checkpoint=true")
    yield "Activations of an image", f"{whole / 1e9:.2f} GB, and {recomputed / 1e9:.2f} GB with `model.use_checkpoint`"

    alone = ["train.global_batch=1", "init.name=null", "schedule.warmup_steps=0", "checkpoint.snapshot_every=0"]
    with stepping(folder / "run", "flowsr", PRESET, *data, *alone) as (loop, step):
        model, taken = loop.training.model, seconds(step)
        assert 0 < model.out[2].weight.norm() < torch.inf, "the step did not move the output layer from zero"
        count = sum(parameter.numel() for parameter in model.parameters())
        yield f"A step of {count:,} parameters", f"{taken:.1f} s, {loop.recorder.flops_per_step / 1e12:.2f} TFLOP"
