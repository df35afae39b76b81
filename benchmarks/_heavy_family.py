"""The toy with a large state. It is apart from its task so that a launcher need not import torch."""

from genk8s_trainers.family import Family
from tests.support.toy_family import PRESETS, ToyConfig

STATE_BYTES = 2**30
FAMILY = Family(
    "heavy", "A toy with a large state.", ToyConfig, "benchmarks._heavy_toy:HeavyToy", None, "demo", PRESETS
)
