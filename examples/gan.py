"""A GAN for scikit-learn's 8x8 digits. Each step has two phases, each with its own optimiser.

genk8s run examples/gan.py:Gan --out runs/gan
genk8s sample runs/gan --count 20 --out samples/gan
"""

import io

import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import softplus
from torch.nn.utils.parametrizations import spectral_norm

from genk8s_trainers.engine.task import Task

NOISE, WIDTH = 16, 256


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = nn.Sequential(
            *(nn.Linear(NOISE, WIDTH, bias=False), nn.BatchNorm1d(WIDTH), nn.ReLU()),
            *(nn.Linear(WIDTH, WIDTH), nn.ReLU()),
            *(nn.Linear(WIDTH, 64), nn.Tanh()),
        )
        self.discriminator = nn.Sequential(
            *(spectral_norm(nn.Linear(64, WIDTH)), nn.LeakyReLU(0.2)),
            *(spectral_norm(nn.Linear(WIDTH, WIDTH)), nn.LeakyReLU(0.2)),
            nn.Linear(WIDTH, 1),
        )

    def draw(self, count):
        return self.generator(torch.randn(count, NOISE, device=self.generator[0].weight.device))

    def forward(self, real, phase):
        # Only the phase's own parameters get gradients, so nothing needs to be detached.
        fake = self.discriminator(self.draw(len(real)))
        if phase == "generator":
            return softplus(-fake).mean()
        return softplus(fake).mean() + softplus(-self.discriminator(real)).mean()


class Gan(Task):
    presets = {"demo": {"train": {"steps": 4000, "global_batch": 96, "micro_batch": 96}, "ema": {"decay": 0.99}}}

    def load_data(self):
        return torch.tensor(load_digits().data).float() / 8 - 1

    def build_model(self):
        return Pair()

    def build_optimizer(self, model):
        lr = self.config.optim.lr
        return {
            "discriminator": torch.optim.Adam(model.discriminator.parameters(), 2 * lr, betas=(0.5, 0.99)),
            "generator": torch.optim.Adam(model.generator.parameters(), lr, betas=(0.5, 0.99)),
        }

    def sample(self, model, count):
        row = torch.cat(list(model.draw(count).view(-1, 8, 8)), dim=1)
        image, file = Image.fromarray(row.add(1).mul(127.5).byte().cpu().numpy()), io.BytesIO()
        image.resize((32 * count, 32)).save(file, "PNG")
        yield "row.png", file.getvalue()
