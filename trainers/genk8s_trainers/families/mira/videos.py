"""Frames as a video that loops in a browser."""

import io
from fractions import Fraction

import numpy as np
from PIL import Image

from genk8s_trainers.data.images import Pixels
from genk8s_trainers.utils.extras import needing_extra

SECONDS = 4


def gif(frames: Pixels) -> bytes:
    file, (first, *others) = io.BytesIO(), map(Image.fromarray, frames)
    first.save(
        file, "GIF", save_all=True, append_images=others, duration=max(20, 1000 * SECONDS // len(frames)), loop=0
    )
    return file.getvalue()


def mp4(frames: Pixels) -> bytes:
    with needing_extra("mira"):
        import av

    # Browsers play H.264 in yuv420p, which needs an even width and height.
    frames = np.pad(frames, [(0, 0), (0, frames.shape[1] % 2), (0, frames.shape[2] % 2), (0, 0)], "edge")
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        stream = container.add_stream("libx264", Fraction(len(frames), SECONDS), {"crf": "16"})
        stream.height, stream.width, stream.pix_fmt = frames.shape[1], frames.shape[2], "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
    return file.getvalue()
