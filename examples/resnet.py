"""Fine-tuning a pretrained ResNet on scikit-learn's digits, with a higher rate for its new head.

genk8s run examples/resnet.py:Resnet --out runs/resnet
genk8s eval runs/resnet
genk8s export runs/resnet --out classifier    # for AutoModelForImageClassification.from_pretrained
"""

import dataclasses

import torch
from sklearn.datasets import load_digits
from torch.utils.data import Dataset
from transformers import AutoModelForImageClassification

from genk8s_trainers.config import Config, setting
from genk8s_trainers.engine.task import Task


@dataclasses.dataclass
class ResnetSettings(Config):
    base: str = setting("microsoft/resnet-50", "The pretrained model.", fixed=True)


class Digits(Dataset):
    def __init__(self, rows):
        digits = load_digits()
        self.images, self.labels = torch.tensor(digits.images[rows]).float() / 4 - 2, digits.target[rows]

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = torch.nn.functional.interpolate(self.images[index, None, None], 48, mode="bilinear")[0]
        return {"pixel_values": image.expand(3, -1, -1), "labels": self.labels[index]}


class Resnet(Task[ResnetSettings]):
    presets = {
        "demo": {
            "train": {"steps": 100, "global_batch": 32, "micro_batch": 32},
            "schedule": {"name": "cosine", "warmup_steps": 5},
        }
    }

    def load_data(self):
        return Digits(slice(0, 1500))

    def load_held_out(self):
        return Digits(slice(1500, None))

    def build_model(self):
        base = self.config.base
        return AutoModelForImageClassification.from_pretrained(base, num_labels=10, ignore_mismatched_sizes=True)

    def build_optimizer(self, model):
        lr = self.config.optim.lr
        groups = [{"params": model.resnet.parameters()}, {"params": model.classifier.parameters(), "lr": 10 * lr}]
        return torch.optim.AdamW(groups, lr)

    def measure(self, model, batch):
        output = model(**batch)
        return {"loss": output.loss, "accuracy": (output.logits.argmax(1) == batch["labels"]).float().mean()}
