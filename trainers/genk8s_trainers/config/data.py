"""The settings of training data and of evaluation."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from genk8s_trainers.config.settings import setting
from genk8s_trainers.errors import UserError

INCEPTION_ADVICE = (
    "Set eval.inception to weights-inception-2015-12-05-6726825d.pth, which comes with release v0.2.0 of "
    "github.com/toshas/torch-fidelity."
)


@dataclass
class DataConfig:
    path: str | None = setting(None, "The training data: a path or an s3:// URL.")
    name: str | None = setting(None, "The data set; on a cluster, `data.path` defaults to <bucket>/data/<name>.")
    workers: int = setting(
        0, "Processes per rank that load batches ahead; 0 loads them in the rank.", minimum=0, maximum=256
    )
    allow_change: bool = setting(False, "Resume although the data differ from what the run has trained on.")
    cache_gib: float = setting(
        20.0, "Most disk space on a node for data read from S3; 0 is off. A fifth of the disk stays free.", minimum=0
    )
    shuffle: bool = setting(True, "Shuffle a large set when preparing it, so that training can stream it in blocks.")
    compress: bool = setting(True, "When preparing, keep a large JPEG or WebP image as its file; no pixel changes.")
    prepare_in: str | None = setting(
        None, "Where raw data at `data.path` are prepared: by default the cache, on a cluster <bucket>/data/prepared."
    )
    held_out: float = setting(
        0.05,
        "Share of samples that preparing keeps from training, unless the source has a split.",
        minimum=0,
        maximum=0.9,
    )
    value_range: list[float] = setting(
        [], "Black and white in 16-bit and float images, as in `0,4095`; empty takes 0 to 65535, or 0 to 1."
    )
    max_broken: float = setting(
        0.05, "Share of broken files at which preparing stops; one is always let through.", minimum=0, maximum=1
    )
    class_depth: int | None = setting(
        None, "How many levels of folders name an image's class; 0 is one class, and null finds out.", minimum=0
    )
    image_column: str | None = setting(None, "The column, or WebDataset extension, of the images; null finds out.")
    label_column: str | None = setting(None, "The column or JSON key of the images' labels; null finds out.")
    caption_column: str | None = setting(None, "The column or JSON key of the images' captions; null finds out.")
    captions: bool = setting(True, "Whether preparing keeps the images' captions.")


def with_implied(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Complete a run's settings, by dotted key. One that lacks these keys must prepare its data as it did before."""
    implied = {"data.shuffle": False, "data.compress": False, "data.captions": False}
    return (implied if stored.get("data.path") else {}) | dict(stored)


@dataclass
class EvalConfig:
    every_steps: int | None = setting(None, "Evaluate at multiples of this step and at the end; 0 is off.", minimum=0)
    count: int = setting(1024, "Images drawn for FD-DINOv2, FID and their like; 0 is off.", minimum=0, maximum=10**6)
    held_out_count: int = setting(4096, "Most held-out samples that are measured.", minimum=0)
    batch: int = setting(32, "Samples in one forward pass of an evaluation.", minimum=1, maximum=2**20)
    guidance: list[float] = setting([], "Guidance scales to score, each with the same noise; empty takes the config's.")
    encoder: str | None = setting(
        "facebook/dinov2-small", "The DINOv2 model: a hub name, a folder or an s3:// URL; null is off."
    )
    resolution: int = setting(224, "Side to which images are resized for the encoder.", minimum=14, maximum=1024)
    inception: str | None = setting(None, "Also score FID, sFID and IS, with these weights: a path or an s3:// URL.")
    reference: str | None = setting(None, "A reference batch of ADM's evaluator (.npz), in place of the real images.")

    def check(self) -> None:
        if 0 < self.count < 4:
            raise UserError("Precision and recall need 4 images or more. Raise eval.count, or set it to 0.")
        if self.reference and not self.inception:
            raise UserError(f"eval.reference is for FID, which needs Inception's weights.\n{INCEPTION_ADVICE}")
        if self.count and not (self.encoder or self.inception):
            raise UserError(
                "Nothing would score the drawn images. Set eval.encoder or eval.inception, or eval.count=0."
            )

    def advice(self, name: str) -> str | None:
        return INCEPTION_ADVICE if name == "inception" else None
