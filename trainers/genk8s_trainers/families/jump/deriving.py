"""Measure the data and solve the schedule for them. This happens once, when a run begins."""

import logging

import numpy as np
import torch
from torch import Tensor

from genk8s_trainers.errors import UserError
from genk8s_trainers.families.jump.config import JumpConfig
from genk8s_trainers.families.jump.data_config import PUBLISHED_IMAGES
from genk8s_trainers.families.jump.datasets import Data, RowSet
from genk8s_trainers.families.jump.metadata import DOCUMENTS, IMAGES, RANGES, RATINGS, TABLE, DataMetadata
from genk8s_trainers.families.jump.schedules import checked_schedule
from genk8s_trainers.interop.weights import Weights

log = logging.getLogger(__name__)

_FORMS = {"20news": DOCUMENTS, "nips": DOCUMENTS, "ml_1m": RATINGS, "ml_10m": RATINGS, "ml_20m": RATINGS}
_UNET_TENSOR = "_model.in_conv.weight"


def derived_of_data(config: JumpConfig, with_held_out: bool = False) -> dict[str, Tensor]:
    data = Data(config)
    metadata = _metadata_of(data, config, with_held_out)
    if metadata.form != TABLE:
        return metadata.as_derived()
    ranges = np.stack([ends.toarray().ravel() for ends in (data.rows.train.min(axis=0), data.rows.train.max(axis=0))])
    return metadata.as_derived() | {RANGES: torch.from_numpy(ranges).float()}


def _metadata_of(data: Data, config: JumpConfig, with_held_out: bool) -> DataMetadata:
    metadata = data.metadata()
    if data.has_images:
        config.check_images(metadata.shape[-1])
        return _solved(metadata, config, config.stated_signal(data.layout) or data.images().mean())
    rows = data.rows
    splits = [rows.train, rows.held_out] if with_held_out and not config.data.chosen_builtin else [rows.train]
    matrices = [RowSet(split, metadata, config, "").matrix for split in splits]
    config.check_range(float(matrices[0].min()), float(matrices[0].max()))
    if config.data.name in PUBLISHED_IMAGES and matrices[0].max() > (limit := config.diffusion.clip_max or np.inf):
        raise UserError(
            f"These settings are for images, and would cut these data's samples off at {limit:g}. Add --preset demo."
        )
    if config.diffusion.bits and not all(metadata.whole):
        log.warning("diffusion.type=%s cuts off the fractions of these data.", config.diffusion.type)
    total = sum(matrix.data.sum(dtype=np.float64) for matrix in matrices)
    mean = float(total) / sum(matrix.shape[0] for matrix in matrices) / metadata.shape[0]
    return _solved(metadata, config, config.stated_signal(None) or mean)


def derived_of_import(config: JumpConfig, weights: Weights) -> dict[str, Tensor]:
    """The original's checkpoint holds neither its data's mean nor its schedule."""
    name, is_unet = config.data.name, _UNET_TENSOR in weights.around(_UNET_TENSOR).tensors
    has_data = config.data.path is not None or config.data.builtin is not None
    if name in PUBLISHED_IMAGES and not is_unet:
        raise UserError(f"{weights.source} is not a network for {name}. Give the --config or --preset that trained it.")
    if has_data:
        # The original holds nothing out.
        return derived_of_data(config, with_held_out=True)
    stat = config.stated_signal(name)
    if stat is None or (is_unet and name not in PUBLISHED_IMAGES):
        raise UserError(
            f"{weights.source} does not hold the mean of its data, on which the schedule depends. "
            "Add data.path=PATH, or for rows of numbers diffusion.signal_stat=MEAN."
        )
    if name in PUBLISHED_IMAGES:
        return metadata_of_published_images(config, name).as_derived()
    form, width = _FORMS.get(name or "", TABLE), weights.shape("_model.out_fc.1.weight", 2)[0]
    is_whole = config.data.binary or (form == DOCUMENTS and not config.data.tf_idf)
    metadata = DataMetadata(form, [width // (config.diffusion.bits or 1)], whole=[is_whole])
    metadata.ceiling = 1.0 if config.data.binary else None
    return _solved(metadata, config, stat).as_derived()


def metadata_of_published_images(config: JumpConfig, name: str) -> DataMetadata:
    return _solved(DataMetadata(IMAGES, list(PUBLISHED_IMAGES[name])), config, config.stated_signal(name) or 0.0)


def _solved(metadata: DataMetadata, config: JumpConfig, signal_stat: float) -> DataMetadata:
    if not signal_stat > 0:
        raise UserError("The data's mean is not above 0, so no schedule fits. Check data.path and data.out_type.")
    try:
        schedule = checked_schedule(config.diffusion, signal_stat)
    except UserError as error:
        raise UserError(f"The data's mean is {signal_stat:.4g}. {error}") from None
    metadata.solved = solved = schedule.solved
    if config.diffusion.is_jump:
        log.info("Mean %.6g, lambda %.6g, last log-SNR %.1f.", solved.signal_stat, solved.lbd, schedule.last_logsnr)
    return metadata
