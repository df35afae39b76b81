"""A batch of images of mixed sizes says how to crop them."""

import numpy as np
import pytest
import torch
from PIL import Image

from genk8s_trainers.data.images import PicturePreparer
from genk8s_trainers.data.images.crops import center_crop
from genk8s_trainers.engine.datasets import Collated
from genk8s_trainers.engine.task import Task
from genk8s_trainers.errors import UserError
from tests.data.preparing import encoded, prepare, write_files

BOTH, RNG = np.arange(2), np.random.default_rng(0)


def test_prepared_images_join_once_they_are_cropped_as_advised(tmp_path):
    class Cropping(PicturePreparer):
        def convert(self, image):
            return {"pixels": center_crop(image, 4)}

    source = write_files(
        tmp_path / "source", {f"{width}.png": encoded(Image.new("RGB", (width, 4))) for width in (5, 6)}
    )
    with pytest.raises(UserError, match=r"pixels is \(4, [56], 3\) and \(4, [56], 3\).\nCrop .* center_crop"):
        prepare(source, tmp_path / "mixed").train.batch(BOTH)
    assert prepare(source, tmp_path / "cropped", Cropping()).train.batch(BOTH)["pixels"].shape == (2, 4, 4, 3)


@pytest.mark.parametrize("sample", [lambda image: image, lambda image: (image, 0), lambda image: {"image": image}])
def test_a_torch_data_set_is_told_where_to_crop(sample):
    samples = Collated([sample(torch.ones(3, 4, width)) for width in (5, 6)], lambda all: Task.collate(None, all))
    with pytest.raises(UserError, match=r"\(3, 4, 5\) and \(3, 4, 6\).\nResize and crop .* __getitem__"):
        samples.batch(BOTH, RNG)
