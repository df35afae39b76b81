"""Small families as a user would write them, around models of diffusers, transformers and peft."""

import dataclasses
import functools
import os
import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from genk8s_trainers.config import Config, setting
from genk8s_trainers.engine.task import Task

PRESETS = {
    "demo": {
        "train": {"steps": 2, "global_batch": 4, "micro_batch": 4},
        "optim": {"lr": 0.05},
        "ema": {"decay": 0.5},
        "metrics": {"port": None},
    }
}


class Noise:
    def __len__(self):
        return 8

    def batch(self, indices, rng):
        return {"x": torch.from_numpy(rng.random((len(indices), 1, 4, 4), np.float32))}


class Line(nn.Linear):
    def forward(self, x):
        return super().forward(x).square().mean()


class Plain(Task[Config]):
    presets = PRESETS

    def load_data(self):
        return Noise()

    def build_model(self):
        return Line(4, 4)

    def sample(self, model, count):
        yield "drawn.txt", repr([model(torch.randn(count, 4)).item(), np.random.rand(), random.random()]).encode()
        if self.config.sample.input:
            yield "echo.txt", Path(self.config.sample.input).read_bytes()


@dataclasses.dataclass
class RichConfig(Config):
    weights: dict[str, float] = setting({"a": 1.0}, "Of each loss.")
    widths: dict[int, tuple[int, ...]] = setting({10: (1, 2), 2: ()}, "By level.", fixed=True)
    names: dict[str, Any] = setting({"a": 1}, "Anything.", fixed=True)
    betas: tuple[float, float] = (0.9, 0.99)


class Rich(Plain, Task[RichConfig]):
    def sample(self, model, count):
        config = self.config
        yield "settings.txt", repr((config.weights, config.widths, config.names, config.betas)).encode()


def tiny_unet():
    from diffusers import UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return UNet2DModel(4, 1, 1, layers_per_block=1, norm_num_groups=2, add_attention=False, **blocks)


def tiny_gpt():
    from transformers import GPT2Config, GPT2LMHeadModel

    # An adapter needs the same base wherever it is loaded.
    with torch.random.fork_rng():
        torch.manual_seed(0)
        sizes = GPT2Config(vocab_size=8, n_positions=32, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
        return GPT2LMHeadModel(sizes)


def output_of(part, x):
    if "UNet" in type(getattr(part, "get_base_model", lambda: part)()).__name__:
        return part(x, 3).sample
    return part(input_ids=(x.flatten(1) * 8).long()).logits


class Holder(nn.Module):
    def __init__(self, **parts):
        super().__init__()
        self.names = list(parts)
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, x):
        return sum(output_of(getattr(self, name), x).square().mean() for name in self.names)


class Diffusion(Plain):
    def build_model(self):
        from diffusers import DDPMScheduler

        unet = tiny_unet()
        first, second = unet.mid_block.resnets
        second.conv1.weight = first.conv1.weight
        model = Holder(unet=unet, encoder=tiny_gpt().requires_grad_(False))
        model.scheduler = DDPMScheduler(num_train_timesteps=7)
        model.register_buffer("table", torch.arange(3.0))
        return model


class RandomHead(Plain):
    def build_model(self):
        from peft import LoraConfig, get_peft_model

        base = tiny_gpt()
        base.lm_head = nn.Linear(8, 8, bias=False)
        return Holder(lm=get_peft_model(base, LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)))


class Conditioned(Holder):
    def __init__(self):
        super().__init__(unet=tiny_unet(), text=tiny_gpt())
        self.label = nn.Embedding(1, 4)

    def forward(self, x):
        return super().forward(x) + self.label.weight.square().sum()


class Several(Plain):
    @functools.cached_property
    def tokenizer(self):
        from tokenizers import Tokenizer, models
        from transformers import PreTrainedTokenizerFast

        words = Tokenizer(models.WordLevel({"a": 0, "[IMG_BREAK]": 1}, "a"))
        special = {"extra_special_tokens": {"image_break_token": "[IMG_BREAK]"}}
        return PreTrainedTokenizerFast(tokenizer_object=words, token=os.environ.get("HF_TOKEN"), **special)

    def build_model(self):
        return Conditioned()


class Lora(Plain):
    def build_model(self):
        from peft import LoraConfig, get_peft_model

        base = tiny_gpt()
        model = Holder(lm=get_peft_model(base, LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)))
        model.base = base
        return model


class Injected(Plain):
    def build_model(self):
        from peft import LoraConfig

        base = tiny_gpt()
        base.add_adapter(LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))
        # This is trained, and is no part of the adapter.
        base.transformer.ln_f.weight.requires_grad_()
        return Holder(lm=base)


class InjectedUnet(Plain):
    def build_model(self):
        from peft import LoraConfig, inject_adapter_in_model

        return Holder(unet=inject_adapter_in_model(LoraConfig(r=2, target_modules=["conv1"]), tiny_unet()))


class Itself(Plain):
    def build_model(self):
        from transformers import GPT2LMHeadModel

        class WithLoss(GPT2LMHeadModel):
            def forward(self, x=None, **inputs):
                return super().forward(**inputs) if x is None else output_of(self, x).square().mean()

        return WithLoss(tiny_gpt().config)
