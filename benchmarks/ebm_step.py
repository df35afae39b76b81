"""One training step of `ebm`'s `blender64` at full size and batch 1, as an energy vs. plain noise prediction.

The step is the engine's own, with AdamW, on a rendered 64x64 image, timed once. Saved activations are the distinct
tensors, apart from weights, that autograd holds for the backward pass.
"""

import torch

from benchmarks._timing import seconds
from tests.support.stepping import stepping

SETTINGS = "data.builtin=shapes", "data.name=null", "data.workers=0", "train.global_batch=1", "train.micro_batch=1"


def saved_bytes(model, batch):
    weights, sizes = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}, {}

    def note(tensor):
        storage = tensor.untyped_storage()
        sizes[storage.data_ptr()] = storage.nbytes() * (storage.data_ptr() not in weights)
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        assert model(**batch)["loss"].isfinite()
    return sum(sizes.values())


def cost(folder, form):
    with stepping(folder / form, "ebm", "blender64", *SETTINGS, f"model.form={form}") as (loop, step):
        model, device = loop.training.model, loop._world.device
        time = seconds(step, device)
        batch = {name: value.to(device) for name, value in loop.training.dataset.batch([0], None).items()}
        return time, saved_bytes(model, batch) / 1e9


def measure(folder):
    (time, memory), (plain_time, plain_memory) = cost(folder, "energy_dae"), cost(folder, "epsilon")
    yield "A step", f"{time:.1f} s vs. {plain_time:.1f} s ({time / plain_time:.1f}x)"
    yield "Saved activations", f"{memory:.2f} GB vs. {plain_memory:.2f} GB ({memory / plain_memory:.1f}x)"
