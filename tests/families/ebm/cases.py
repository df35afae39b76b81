"""Models from the original's vectors, and stand-ins whose noisy densities are known exactly."""

import dataclasses
import math

import numpy as np
import torch

from genk8s_trainers.families.ebm import FAMILY
from genk8s_trainers.families.ebm.metadata import FACTOR, DataMetadata
from genk8s_trainers.families.ebm.model import ImageDenoiser, PlaneDenoiser
from genk8s_trainers.families.ebm.plane import DENSITIES, Box
from genk8s_trainers.families.ebm.schedule import levels_of
from tests.support.vectors import Vector

COSINE = "squaredcos_cap_v2"
ENCODERS = {"clevr_norel": "class", "clevr_pos": "position", "clevr_count": "attributes", "clevr_rel": "relation"}
PLANE_LEVELS = levels_of(COSINE, 100)


class EbmVector(Vector):
    """The tolerance of these is a share of an array's largest value, or of 1."""

    def __init__(self, name):
        super().__init__("ebm", name)

    def check(self, key, actual):
        expected = self.arrays[key]
        actual = actual.detach().numpy() if isinstance(actual, torch.Tensor) else np.asarray(actual)
        assert actual.shape == expected.shape, key
        assert np.abs(actual - expected).max() <= self._tolerance * max(1, np.abs(expected).max()), key


def sampling(preset="blender64", **changes):
    return dataclasses.replace(FAMILY.resolve(preset).sample, **changes)


def image_config(original):
    same = ("num_channels", "channel_mult", "num_res_blocks", "attention_resolutions", "num_heads", "dropout")
    same += ("num_head_channels", "num_heads_upsample", "use_scale_shift_norm", "resblock_updown", "learn_sigma")
    settings = {f"model.{key}": original[key] for key in same} | {
        "model.form": original["parameterisation"],
        "model.upscale_factor": 4 if original.get("super_res") else None,
        "data.image_size": original["image_size"],
        "diffusion.noise_schedule": original["noise_schedule"],
        "diffusion.steps": original["diffusion_steps"],
    }
    return FAMILY.restore(settings)


def image_model(vector):
    sizes = [int(size) for size in (vector.config["num_classes"] or "").split(",") if size]
    metadata = DataMetadata(ENCODERS[vector.config["dataset"]] if sizes else "none", sizes)
    model = ImageDenoiser(image_config(vector.config), metadata)
    assert list(model.network.state_dict()) == list(vector.shapes)
    model.network.load_state_dict(vector.weights())
    return model


def plane_model(vector, form="energy_dae", factors="ab"):
    config = FAMILY.resolve("notebook_product", None, [f"model.form={form}"])
    model = PlaneDenoiser(config, DataMetadata(FACTOR, [len(factors)]))
    model.network.load_state_dict({name: tensor for name, tensor in vector.weights().items() if name[0] in factors})
    return model


class Exact:
    """Stands in for a model that has learnt these 2D densities perfectly."""

    has_energy, tables = True, torch.zeros(0)

    def __init__(self, *names):
        self._densities = [DENSITIES[name] for name in names]

    def branches(self, x, t, conditions):
        level = PLANE_LEVELS[t]
        logs = [_log_density(self._densities[number], x.double(), level) for number in conditions]
        return -level.sigma * torch.stack(logs)[..., None]

    def energy_terms(self, x, output):
        return output


def _log_density(density, x, level):
    scale = math.sqrt(level.signal)
    if isinstance(density, Box):
        low, high = torch.tensor(density.low), torch.tensor(density.high)
        # By symmetry about the middle, where both terms are small and keep their digits.
        away, half = (x - scale * (low + high) / 2).abs(), scale * (high - low) / 2
        near, far = (torch.special.log_ndtr((edge - away) / level.sigma) for edge in (half, -half))
        return (near + torch.log1p(-torch.exp(far - near)) - torch.log(2 * half)).sum(1)
    variance = level.signal * density.deviation**2 + level.sigma**2
    squares = (x[:, None] - scale * torch.from_numpy(density.means)).square().sum(2)
    return (-squares / (2 * variance)).logsumexp(1) - math.log(16 * math.pi * variance)


def product_hits(points):
    """The share within 0.15 of the two Gaussians that are the product of the ring and the bar."""
    points = np.asarray(points)
    return float((np.hypot(points[:, 0], np.abs(points[:, 1]) - 0.5) < 0.15).mean())
