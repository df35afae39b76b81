"""Files in the form of those that LPIPS reads. The published trunks are too large for the tests, so these stand in."""

import io
import re
import zipfile

import torch

from genk8s_trainers.config.lpips import PUBLISHED_FILES, LpipsConfig
from genk8s_trainers.scoring.lpips import channel_shapes, trunk_shapes
from tests.vectors.weights import fill


def write_lpips_files(folder, net, tensors=None):
    """Adds one net to `folder`, which then does for `lpips.folder`. `tensors` are a vector's, or else made up."""
    if tensors is None:
        tensors = {name: torch.from_numpy(fill(name, shape, "")) for name, shape in trunk_shapes(net).items()}
        tensors |= {name: torch.full(shape, 0.1) for name, shape in channel_shapes(net).items()}
    named = {re.sub(r"net\.slice\d", "features", name.removeprefix("lpips_loss.")): t for name, t in tensors.items()}
    folder.mkdir(parents=True, exist_ok=True)
    torch.save({name: named[name] for name in trunk_shapes(net)}, folder / PUBLISHED_FILES[net])
    torch.save({name: named[name] for name in channel_shapes(net)}, channels := io.BytesIO())
    with zipfile.ZipFile(folder / PUBLISHED_FILES["channels"], "a") as wheel:
        wheel.writestr(f"lpips/weights/v0.1/{net}.pth", channels.getvalue())
    return LpipsConfig(folder=str(folder))
