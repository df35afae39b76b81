"""A class-conditional DDPM (Ho et al., 2020) on diffusers' UNet, for scikit-learn's 8x8 digits.

genk8s run examples/ddpm.py:Ddpm --out runs/ddpm
genk8s sample runs/ddpm --count 100 --out samples/ddpm
genk8s export runs/ddpm --out ddpm-unet    # for UNet2DModel.from_pretrained
"""

import io

import torch
from diffusers import DDPMScheduler, UNet2DModel
from diffusers.utils import make_image_grid, pt_to_pil
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import Dataset

from genk8s_trainers.engine.task import Task


class Digits(Dataset):
    def __init__(self):
        digits = load_digits()
        self.images, self.labels = torch.tensor(digits.images[:, None]).float() / 8 - 1, digits.target

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        shift = int(torch.randint(-1, 2, ()))
        return self.images[index].roll(shift, -1), self.labels[index]


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.scheduler = DDPMScheduler(beta_schedule="squaredcos_cap_v2")
        self.unet = UNet2DModel(
            sample_size=8,
            in_channels=1,
            out_channels=1,
            block_out_channels=(32, 64),
            down_block_types=("DownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "UpBlock2D"),
            layers_per_block=1,
            norm_num_groups=8,
            num_class_embeds=10,
        )

    def forward(self, images, labels):
        noise = torch.randn_like(images)
        times = torch.randint(self.scheduler.config.num_train_timesteps, (len(images),), device=images.device)
        predicted = self.unet(self.scheduler.add_noise(images, noise, times), times, labels).sample
        return nn.functional.mse_loss(predicted, noise)


class Ddpm(Task):
    presets = {
        "demo": {
            "train": {"steps": 1000, "global_batch": 48, "micro_batch": 48},
            "optim": {"lr": 0.002},
            "schedule": {"name": "cosine", "warmup_steps": 20},
            "ema": {"decay": 0.99},
        }
    }

    def load_data(self):
        return Digits()

    def build_model(self):
        return Denoiser()

    def sample(self, model, count):
        scheduler, device = DDPMScheduler.from_config(model.scheduler.config), model.unet.device
        scheduler.set_timesteps(50)
        images, labels = torch.randn(count, 1, 8, 8, device=device), torch.arange(count, device=device) % 10
        for time in scheduler.timesteps:
            images = scheduler.step(model.unet(images, time, labels).sample, time, images).prev_sample
        columns, file = count if count % 10 else 10, io.BytesIO()
        make_image_grid(pt_to_pil(images), count // columns, columns, resize=32).save(file, "PNG")
        yield "grid.png", file.getvalue()
