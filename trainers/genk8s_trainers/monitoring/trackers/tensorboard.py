"""TensorBoard event files, kept in the run."""

import io
import json
import shutil
import textwrap
from collections.abc import Mapping
from pathlib import PurePosixPath

import numpy as np
from PIL import Image
from tensorboardX import SummaryWriter
from tensorboardX.proto.summary_pb2 import Summary

from genk8s_trainers.monitoring.trackers.base import IMAGES, TEXTS, Context, Tracker
from genk8s_trainers.secrets import mask, mask_values


class TensorBoardTracker(Tracker):
    name = "tensorboard"

    def __init__(self, context: Context, run_id: str) -> None:
        super().__init__(context, run_id)
        self._folder = context.scratch / "events"
        self._writer: SummaryWriter | None = None
        self._add_text("config", json.dumps(mask_values(context.config), indent=2, ensure_ascii=False), context.attempt)

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._open().add_scalar(name, value, step)

    def previews(self, step: int, files: Mapping[str, bytes]) -> None:
        for name, content in files.items():
            kind = PurePosixPath(name).suffix.lower()
            if kind == ".gif":
                self._add_animation(f"previews/{name}", content, step)
            elif kind in IMAGES:
                pixels = np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))
                self._open().add_image(f"previews/{name}", pixels, step, dataformats="HWC")
            elif kind in TEXTS:
                self._add_text(f"previews/{name}", mask(content.decode(errors="replace")), step)

    def end_segment(self, label: str) -> dict[str, bytes]:
        if self._writer is None:
            return {}
        self._writer.close()
        self._writer = None
        (events,) = self._folder.iterdir()
        content = events.read_bytes()
        shutil.rmtree(self._folder)
        # TensorBoard reads the files of a folder in the order of their names.
        return {f"events.out.tfevents.{label}": content}

    def _open(self) -> SummaryWriter:
        self._writer = self._writer or SummaryWriter(str(self._folder))
        return self._writer

    def _add_animation(self, tag: str, content: bytes, step: int) -> None:
        # TensorBoard has no videos, but it plays a GIF that is stored as it is.
        width, height = Image.open(io.BytesIO(content)).size
        image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=content)
        self._open()._get_file_writer().add_summary(Summary(value=[Summary.Value(tag=tag, image=image)]), step)

    def _add_text(self, tag: str, text: str, step: int) -> None:
        # TensorBoard renders Markdown, in which indented text is shown as it is.
        self._open().add_text(tag, textwrap.indent(text, "    "), step)
