"""An image family that learns each class's mean image, so that its scores can be foreseen."""

import dataclasses

import numpy as np
import torch
from PIL import Image
from torch import nn

from genk8s_trainers.config import Config, setting
from genk8s_trainers.data import open_data
from genk8s_trainers.data.images import PicturePreparer
from genk8s_trainers.engine.task import Task
from genk8s_trainers.viz.images import png

PAINTER = f"{__file__}:Painter"
SIDE = 8
COLOURS = {"blue": (30, 60, 220), "red": (220, 40, 30)}


def write_images(folder, count, side=SIDE):
    """`count` noisy images in all, in a sub-folder for each colour."""
    rng = np.random.default_rng(0)
    for number in range(count):
        name, colour = list(COLOURS.items())[number % len(COLOURS)]
        (folder / name).mkdir(parents=True, exist_ok=True)
        pixels = rng.normal(colour, 8, (side, side, 3)).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(folder / name / f"{number:05}.png")
    return folder


@dataclasses.dataclass
class PainterConfig(Config):
    noise: float = setting(8.0, "Added to a drawn image. Guidance takes its place.")


class Means(nn.Module):
    def __init__(self):
        super().__init__()
        self.means = nn.Parameter(torch.full((len(COLOURS), SIDE, SIDE, 3), 0.5))

    def forward(self, pixels, label):
        return (self.means[label] - pixels / 255).square().mean()


class Painter(Task[PainterConfig]):
    presets = {  # noqa: RUF012
        "demo": {
            "train": {"steps": 60, "global_batch": 16, "micro_batch": 4},
            "optim": {"lr": 0.05},
            "schedule": {"name": "linear"},
            "eval": {"count": 40, "batch": 8, "resolution": 28},
            "metrics": {"port": None},
        }
    }

    @classmethod
    def preparer(cls, config):
        return PicturePreparer(SIDE)

    def load_data(self):
        return open_data(self.config, self.preparer(self.config)).train

    def load_held_out(self):
        return open_data(self.config, self.preparer(self.config)).held_out

    def load_real_pictures(self):
        return self.load_data()

    def build_model(self):
        return Means()

    def draw_pictures(self, model, indices, guidance):
        means = 255 * model.means[indices % len(COLOURS)]
        noise = self.config.noise if guidance is None else guidance
        return (means + noise * torch.randn_like(means)).clamp(0, 255).byte()

    def sample(self, model, count):
        for number, pixels in enumerate(self.draw_pictures(model, np.arange(count), None)):
            yield f"{number:06}.png", png(pixels.cpu().numpy())
