"""The original's outputs, with its configs turned into ours."""

import dataclasses
import functools
import math

import numpy as np
import torch

from genk8s_trainers.families.jump.config import ModelConfig
from genk8s_trainers.families.jump.diffusion_config import DiffusionConfig
from genk8s_trainers.families.jump.model import Model
from genk8s_trainers.families.jump.schedules import Schedule, solve
from tests.support.vectors import Vector


class Case(Vector):
    def check(self, key, actual):
        """Where there are weights, the absolute tolerance grows with the array's largest value."""
        if not self.shapes:
            return super().check(key, actual)
        expected, tolerance = self.arrays[key], self._tolerance
        atol = tolerance["atol"] * max(1, np.abs(expected).max())
        assert tuple(actual.shape) == expected.shape, key
        return np.testing.assert_allclose(actual.detach().numpy(), expected, tolerance["rtol"], atol, err_msg=key)

    def check_gradients(self, model, prefix=""):
        norms = {name: parameter.grad.norm() for name, parameter in model.named_parameters()}
        norms["total"] = torch.stack(list(norms.values())).norm()
        for name in self.names(f"{prefix}grad_norm/"):
            self.check(f"{prefix}grad_norm/{name}", norms[name])

    def model(self, shape, variant=None):
        changes = self.config["variants"][variant] if variant else {}
        network = self.config["model"] | changes.get("model", {})
        settings = network_settings(network)
        model = Model(settings, schedule_of(self.config["diffusion"] | changes.get("diffusion", {})), tuple(shape))
        model.load_state_dict(self.weights())
        return model


@functools.cache
def case(name):
    return Case("jump", name)


def variants(*names):
    return [(name, variant) for name in names for variant in case(name).config["variants"]]


def network_settings(original):
    known = {field.name for field in dataclasses.fields(ModelConfig)}
    values = {key: value for key, value in original.items() if key in known}
    for key in values.keys() & {"multiplier", "apply_attn"}:
        values[key] = np.atleast_1d(values[key]).tolist()
    return ModelConfig(**values)


def schedule_of(original):
    values = {key: None if value == "auto" else value for key, value in original.items()}
    values["clip_min"], values["clip_max"] = values.pop("clip_range", None) or (None, None)
    values["input_min"], values["input_max"] = values.pop("input_clip", None) or (None, None)
    settings = DiffusionConfig(**values | {"normalize": values.get("normalize") or []})
    if not settings.is_jump and original.get("beta_end") == "auto":
        # The original took its target for ln(alpha).
        settings.logsnr_end = -math.log(math.expm1(-2 * settings.logsnr_end))
    return Schedule(settings, solve(settings, settings.signal_stat or 1.0))


def replay(monkeypatch, draws, *functions):
    """Make these functions of torch return the original's draws in turn. Gives the list of their first arguments."""
    left, asked = iter(draws), []

    def draw(first, **_):
        asked.append(first)
        return next(left)

    for function in functions:
        monkeypatch.setattr(torch, function, draw)
    return asked
