"""Outputs of the original projects' code, which ours must reproduce."""

import json
from pathlib import Path

import numpy as np
import torch

from tests.vectors.weights import fill

FOLDER = Path(__file__).parent.parent / "vectors"


def shapes_file(family, name):
    return json.loads((FOLDER / family / f"{name}.shapes.json").read_text())


def shapes_of(tensors):
    return {name: list(tensor.shape) for name, tensor in tensors.items()}


class Vector:
    def __init__(self, family, name):
        about = json.loads((FOLDER / family / f"{name}.json").read_text())
        self.config, self.shapes, self._salt = about["config"], about["weights"], about["salt"]
        self._tolerance = about["tolerance"]
        with np.load(FOLDER / family / f"{name}.npz") as arrays:
            self.arrays = dict(arrays)

    def __getitem__(self, key):
        return torch.from_numpy(self.arrays[key])

    def weights(self):
        return {name: torch.from_numpy(fill(name, shape, self._salt)) for name, shape in self.shapes.items()}

    def names(self, prefix):
        """What follows `prefix` in the keys that begin with it; there must be some."""
        names = [key.removeprefix(prefix) for key in self.arrays if key.startswith(prefix)]
        assert names, f"no key begins with {prefix}"
        return names

    def check(self, key, actual):
        expected = self.arrays[key]
        actual = actual.detach().numpy() if isinstance(actual, torch.Tensor) else np.asarray(actual)
        assert actual.shape == expected.shape, key
        if expected.dtype == np.uint8:
            assert actual.dtype == np.uint8, key
            assert np.abs(actual.astype(int) - expected).max() <= self._tolerance["uint8"], key
        elif expected.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, self._tolerance["rtol"], self._tolerance["atol"], err_msg=key)
        else:
            np.testing.assert_array_equal(actual, expected, err_msg=key)

    def check_gradients(self, model):
        for name in self.names("grad_norm."):
            self.check(f"grad_norm.{name}", model.get_parameter(name).grad.norm())

    def watch(self, model):
        """A dictionary that a forward pass fills with the outputs of the modules that the vector has."""
        seen = {}
        for name in self.names("act."):
            model.get_submodule(name).register_forward_hook(
                lambda _module, _inputs, output, key=f"act.{name}": seen.__setitem__(key, output)
            )
        return seen

    def check_activations(self, seen):
        for name in self.names("act."):
            self.check(f"act.{name}", seen[f"act.{name}"])
