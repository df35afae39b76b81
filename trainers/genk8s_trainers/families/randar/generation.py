"""Grids of codes from a model: whole images, the missing part of one, and images at twice the resolution."""

import itertools

import torch
from torch import Tensor

from genk8s_trainers.families.randar.config import RandarSampleConfig
from genk8s_trainers.families.randar.decoding import decode
from genk8s_trainers.families.randar.model import Transformer, shuffled
from genk8s_trainers.families.randar.rotary import rotation_table


def as_grid(slot_codes: Tensor, order: Tensor, side: int) -> Tensor:
    return torch.empty_like(slot_codes).scatter_(1, order, slot_codes).view(-1, side, side)


def generate(
    model: Transformer,
    settings: RandarSampleConfig,
    labels: Tensor,
    order: Tensor | None = None,
    uniform: Tensor | None = None,
) -> Tensor:
    """Generate codes [batch, side, side]. The order and the draws are random unless they are given."""
    if order is None:
        order = model.draw_order(len(labels))
    slot_codes = decode(model, settings, labels, model.rotations[order], known=order[:, :0], uniform=uniform)
    return as_grid(slot_codes, order, model.side)


def extrapolate(
    model: Transformer,
    settings: RandarSampleConfig,
    labels: Tensor,
    order: Tensor | None = None,
    uniform: Tensor | None = None,
    hidden: Tensor | None = None,
) -> Tensor:
    """Generate codes [batch, 2 side, 2 side]: first an ordinary image on the even rows and columns, then the rest."""
    side, cells, device = 2 * model.side, model.side**2, labels.device
    if order is None:
        even = torch.arange(side) % 2 == 0
        order = _these_first(even[:, None] & even, len(labels), device)
    if hidden is None:
        hidden = shuffled(len(labels), cells, device)[:, : int(cells * settings.spatial_masking_ratio)]
    coarse_order = order[:, :cells] // side // 2 * model.side + order[:, :cells] % side // 2
    coarse = decode(model, settings, labels, model.rotations[coarse_order], known=order[:, :0], uniform=uniform)
    rotations = rotation_table(side, model.head_dim, model.config.rope_base, model.side, settings.ntk_boundary)
    slot_codes = decode(
        model, settings, labels, rotations.to(device)[order], coarse, count_known=True, hidden=hidden, uniform=uniform
    )
    return as_grid(slot_codes, order, side)


def complete(model: Transformer, settings: RandarSampleConfig, labels: Tensor, canvas: Tensor, known: Tensor) -> Tensor:
    """Draw the cells of `canvas`, [rows, columns], that are not `known`, once for each label.

    A canvas larger than the model's grid is covered by half-overlapping windows, the best known one first.
    """
    codes, known = canvas.to(labels.device).repeat(len(labels), 1, 1), known.clone()
    windows = list(itertools.product(*(_spans(length, model.side) for length in canvas.shape)))
    while windows := [window for window in windows if not known[window].all()]:
        rows, columns = max(windows, key=lambda window: int(known[window].sum()))
        order = _these_first(known[rows, columns], len(labels), labels.device)
        given = codes[:, rows, columns].flatten(1).gather(1, order[:, : int(known[rows, columns].sum())])
        slot_codes = decode(model, settings, labels, model.rotations[order], given)
        codes[:, rows, columns] = as_grid(slot_codes, order, model.side)
        known[rows, columns] = True
    return codes


def _spans(length: int, side: int) -> list[slice]:
    starts = [*range(0, length - side, max(1, side // 2)), length - side]
    return [slice(start, start + side) for start in starts]


def _these_first(chosen: Tensor, batch: int, device: torch.device) -> Tensor:
    """Orders that visit the chosen cells, shuffled, and then the others, shuffled."""
    keys = torch.rand(batch, chosen.numel(), device=device) - chosen.flatten().to(device, torch.float32)
    return keys.argsort(dim=1, stable=True)
