"""An absurd size is refused when the settings are resolved."""

import pytest

from genk8s_trainers.config import Config
from genk8s_trainers.config.settings import settings_of
from genk8s_trainers.errors import UserError
from genk8s_trainers.family import find_family

# These name a step, or are caps that a large value merely lifts.
UNBOUNDED = {"tokenizer.step", "distill.step", "adversarial.start", "render.chunk_points", "sample.min_size"}


@pytest.mark.parametrize("name", ["ebm", "flowsr", "mira", "randar", "vq"])
def test_each_of_a_familys_whole_numbers_has_a_maximum(name):
    family, shared = find_family(name), settings_of(Config)
    keys = [key for key, leaf in settings_of(family.schema).items() if leaf.kind is int and key not in shared]
    assert keys
    for key in sorted(set(keys) - UNBOUNDED):
        with pytest.raises(UserError, match=f"{key} must be at most"):
            family.resolve("tiny", None, [f"{key}={2**31}"])
    for preset in family.presets:
        family.resolve(preset)


def test_a_unet_of_too_many_levels_is_refused():
    with pytest.raises(UserError, match="levels"):
        find_family("flowsr").resolve("tiny", None, [f"model.channel_mult={[1] * 100}"])
