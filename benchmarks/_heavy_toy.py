"""The toy with as many more parameters as make a large state."""

import torch
from torch import nn

from benchmarks._heavy_family import STATE_BYTES
from tests.support.toy import Toy

_TENSORS = 16
# A parameter is a float32 in the model, in each of AdamW's two moments, and in the average.
_BYTES_A_PARAMETER = 4 * 4


class HeavyToy(Toy):
    def build_model(self):
        model, length = super().build_model(), STATE_BYTES // _BYTES_A_PARAMETER // _TENSORS
        # They are reduced, averaged and saved like the others. The loss leaves them out, which keeps the step short.
        model.bulk = nn.ParameterList(torch.rand(length) for _ in range(_TENSORS))
        return model
