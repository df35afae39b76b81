"""The features behind FID, sFID and IS: torch-fidelity's port of the Inception network that ADM's evaluator runs."""

import functools
import importlib
import importlib.util
import io
import shlex
import sys
from typing import Any

import torch
from torch import Tensor, nn

from genk8s_trainers.config.data import INCEPTION_ADVICE
from genk8s_trainers.errors import UserError
from genk8s_trainers.interop.weights import read_weights
from genk8s_trainers.scoring.encoder import identity_of

LIBRARY = "torch-fidelity==0.4.0"
POOL_WIDTH, SPATIAL_WIDTH = 2048, 17 * 17 * 7

_PACKAGE = "torch_fidelity"
_SPATIAL_CHANNELS = 7


class Inception(nn.Module):
    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network, self.identity = network, identity_of(network)

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        """`pool` and `spatial` of each of these uint8 [count, height, width, 3] images."""
        taken: list[Tensor] = []
        # The graph calls this layer `mixed_6/conv`.
        tap = self.network.Mixed_6d.branch1x1.register_forward_hook(lambda _, __, output: taken.append(output))
        with tap, torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            (pool,) = self.network(pixels.permute(0, 3, 1, 2))
        return {"pool": pool, "spatial": taken[0][:, :_SPATIAL_CHANNELS].permute(0, 2, 3, 1).flatten(1)}

    def logits(self, pool: Tensor) -> Tensor:
        """Without the last layer's bias, as IS has always been computed."""
        logits: Tensor = pool.double() @ self.network.fc.weight.double().T
        return logits


@functools.lru_cache(maxsize=1)
def load_inception(location: str) -> Inception:
    kind = library_module("feature_extractor_inceptionv3").FeatureExtractorInceptionV3
    # The library would unpickle the user's file without `weights_only`, so it gets the tensors that we have read.
    torch.save(read_weights(location).tensors, file := io.BytesIO())
    file.seek(0)
    try:
        return Inception(kind("inception-v3-compat", ["2048"], feature_extractor_weights_path=file))
    except RuntimeError:
        raise UserError(f"{location} does not hold the Inception network of FID.\n{INCEPTION_ADVICE}") from None


def library_module(name: str) -> Any:
    """Import one module without running the package's `__init__`, which needs torchvision for other networks."""
    if _PACKAGE in sys.modules:
        return importlib.import_module(f"{_PACKAGE}.{name}")
    if (spec := importlib.util.find_spec(_PACKAGE)) is None:
        command = shlex.join([sys.executable, "-m", "pip", "install", "--no-deps", LIBRARY])
        raise UserError(f"eval.inception needs torch-fidelity, which is not installed. Add it with: {command}")
    sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
    try:
        return importlib.import_module(f"{_PACKAGE}.{name}")
    finally:
        # The user's own code may import the whole package later.
        for loaded in [each for each in sys.modules if each.partition(".")[0] == _PACKAGE]:
            del sys.modules[loaded]
