"""An object's views, and the record that holds them.

A view is uint8 [size, size, 4]: its colours on white, and its silhouette. A record keeps each view as a PNG, which is
about a tenth of its size, and of which a sample decodes only the few that it uses.
"""

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageOps

from genk8s_trainers.data import Record
from genk8s_trainers.data.images import Pixels
from genk8s_trainers.families.mira.cameras import Array, Window
from genk8s_trainers.viz.images import png

WHOLE = (0.0, 0.0, 1.0, 1.0)


def pack(views: Sequence[Pixels], cameras: Array) -> Record:
    files = [png(view) for view in views]
    starts = np.cumsum([0, *map(len, files)], dtype=np.int64)
    return {"cameras": cameras, "pngs": np.frombuffer(b"".join(files), np.uint8), "starts": starts}


def unpack(record: Record, number: int) -> Pixels:
    start, end = record["starts"][number : number + 2]
    return np.asarray(Image.open(io.BytesIO(record["pngs"][start:end].tobytes()), formats=["PNG"]))


def resized(view: Pixels, size: int, window: Window = WHOLE) -> Pixels:
    if len(view) == size and window == WHOLE:
        return view
    left, top, width, height = (share * len(view) for share in window)
    box = left, top, min(left + width, len(view)), min(top + height, len(view))
    # CMYK stands for four independent channels. In RGBA, Pillow would weight the colours by the silhouette again.
    channels = Image.frombytes("CMYK", (len(view), len(view)), view.tobytes())
    return np.asarray(channels.resize((size, size), Image.Resampling.BILINEAR, box))


def squared(image: Image.Image, size: int, background: str = "white") -> Pixels:
    """Fit the whole image into the middle of a square, and pad the rest."""
    # Pad a very thin image first, because Pillow refuses to resize a side to 0 pixels.
    least = -(-max(image.size) // size)
    if min(image.size) < least:
        image = ImageOps.pad(image, (max(image.width, least), max(image.height, least)), color=background)
    return np.array(ImageOps.pad(image, (size, size), Image.Resampling.BILINEAR, background))
