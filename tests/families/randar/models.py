"""Small transformers for the tests."""

import torch

from genk8s_trainers.config.settings import settings_of
from genk8s_trainers.families.randar.config import ModelConfig, RandarSampleConfig
from genk8s_trainers.families.randar.model import Transformer


def model_of(vector, **changes):
    settings = {key: value for key, value in vector.config.items() if key in settings_of(ModelConfig)}
    model = Transformer(ModelConfig(**settings | changes))
    model.load_state_dict(vector.weights())
    return model.eval()


def sampling_of(vector):
    settings = dict(vector.config["sampling"])
    settings.pop("extrapolation_factor", None)
    return RandarSampleConfig(steps=settings.pop("num_inference_steps"), **settings)


def random_model(**changes):
    torch.manual_seed(0)
    settings = {"dim": 32, "n_layer": 2, "n_head": 4, "multiple_of": 16, "initializer_range": 0.3}
    model = Transformer(ModelConfig(**settings | {"vocab_size": 20, "block_size": 16, "num_classes": 3} | changes))
    torch.nn.init.normal_(model.output.weight, std=0.3)
    return model.eval()
