"""Preparing images inside the test's own process."""

import io

import numpy as np
import torch
from PIL import Image

from genk8s_trainers.config import DataConfig
from genk8s_trainers.data import PreparedData
from genk8s_trainers.data.images import PicturePreparer
from genk8s_trainers.data.prepare import Preparation


def prepare(source, out, preparer=None, progress=None, **settings):
    preparation = Preparation(preparer or PicturePreparer(), str(source), DataConfig(**{"held_out": 0} | settings))
    preparation.run(str(out), torch.device("cpu"), progress)
    return PreparedData(str(out))


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def grey(value):
    return encoded(Image.new("RGB", (4, 4), (value,) * 3))


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def contents(records):
    """The grey value and the label of each image."""
    return [(int(record["pixels"][0, 0, 0]), int(record["label"])) for record in records.read(np.arange(len(records)))]
