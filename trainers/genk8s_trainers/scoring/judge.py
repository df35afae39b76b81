"""Comparing drawn images with real ones, by the features of DINOv2, of Inception, or of both."""

from collections.abc import Mapping

from torch import Tensor, nn

from genk8s_trainers.config import EvalConfig
from genk8s_trainers.scoring.distances import coverage, frechet_distance, inception_score
from genk8s_trainers.scoring.encoder import load_encoder
from genk8s_trainers.scoring.inception import load_inception
from genk8s_trainers.scoring.reference import Reference

Features = Mapping[str, Tensor]

_OF_DINO = ("fd_dinov2", "precision", "recall")
_OF_INCEPTION = ("fid", "sfid", "inception_score", "inception_precision", "inception_recall")


def main_distance(settings: EvalConfig) -> str:
    """The score by which guidance scales are compared."""
    return (_OF_INCEPTION if settings.inception else _OF_DINO)[0]


def distance_at(settings: EvalConfig, guidance: float) -> str:
    return f"{main_distance(settings)}_at_{guidance:g}"


def picture_scores(settings: EvalConfig) -> list[str]:
    names = [*_OF_DINO * bool(settings.encoder), *_OF_INCEPTION * bool(settings.inception)]
    return names + [distance_at(settings, guidance) for guidance in settings.guidance]


class Judge(nn.Module):
    def __init__(self, settings: EvalConfig, reference: Reference | None) -> None:
        super().__init__()
        self._reference = reference
        has_images = reference is None or len(reference) > 0
        self.dino = load_encoder(settings.encoder, settings.resolution) if settings.encoder and has_images else None
        self.inception = load_inception(settings.inception) if settings.inception else None
        self.identity = "-".join(part.identity for part in (self.dino, self.inception) if part is not None)

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        features: dict[str, Tensor] = {} if self.inception is None else self.inception(pixels)
        return features | ({} if self.dino is None else {"features": self.dino(pixels)})

    def scores(self, real: Features, drawn: Features) -> dict[str, float]:
        """`real` is empty for a reference that holds only statistics."""
        scores = {}
        if self.inception is not None:
            for name, kind in (("fid", "pool"), ("sfid", "spatial")):
                # Stated statistics come first, as in ADM's evaluator. They are of far more images than the file holds.
                if self._reference is not None and kind in self._reference.stated:
                    scores[name] = frechet_distance(self._reference.statistics(kind), drawn[kind])
                elif real:
                    scores[name] = frechet_distance(real[kind], drawn[kind])
            scores["inception_score"] = inception_score(self.inception.logits(drawn["pool"]))
            scores |= _coverages("inception_", real["pool"], drawn["pool"]) if real else {}
        if self.dino is not None:
            scores["fd_dinov2"] = frechet_distance(real["features"], drawn["features"])
            scores |= _coverages("", real["features"], drawn["features"])
        return scores


def _coverages(prefix: str, real: Tensor, drawn: Tensor) -> dict[str, float]:
    return {f"{prefix}precision": coverage(drawn, real), f"{prefix}recall": coverage(real, drawn)}
