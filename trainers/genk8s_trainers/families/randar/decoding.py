"""Parallel decoding: several codes a step, with a cache of keys and values, and guidance."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from genk8s_trainers.families.randar.blocks import Cache
from genk8s_trainers.families.randar.config import RandarSampleConfig
from genk8s_trainers.families.randar.model import Transformer


def step_sizes(slots: int, steps: int, done: int = 0) -> list[int]:
    """How many codes each step decodes: one at first, then more, along a cosine."""
    steps = slots if steps == -1 else steps
    sizes: list[int] = []
    while done < slots:
        target = min(slots, math.floor((1 - math.cos(math.pi / 2 * (len(sizes) + 1) / steps)) * slots + 1))
        sizes.append(max(1, target - done) if sizes else 1)
        done += sizes[-1]
    return sizes


def probabilities(logits: Tensor, settings: RandarSampleConfig) -> Tensor:
    logits = logits / max(settings.temperature, 1e-5)
    if 0 < settings.top_k < logits.shape[-1]:
        logits = logits.masked_fill(logits < logits.topk(settings.top_k).values[..., -1:], -torch.inf)
    if settings.top_p < 1:
        ranked, ranking = logits.softmax(-1).sort(dim=-1, descending=True, stable=True)
        beyond = ranked.cumsum(-1) - ranked > settings.top_p
        logits = logits.masked_fill(beyond.scatter(-1, ranking, beyond), -torch.inf)
    return logits.softmax(-1)


def decode(
    model: Transformer,
    settings: RandarSampleConfig,
    labels: Tensor,
    slot_rotation: Tensor,
    known: Tensor,
    *,
    count_known: bool = False,
    hidden: Tensor | None = None,
    uniform: Tensor | None = None,
) -> Tensor:
    """The codes of all slots, [batch, slots], of which the first are `known`.

    With `count_known`, step sizes and guidance go on as if those had been decoded here. `hidden` lists known slots that
    a third branch does not see, for spatial guidance. `uniform` holds the number that decides each slot's draw.
    """
    (batch, slots), device = slot_rotation.shape[:2], labels.device
    done = known.shape[1]
    uncounted = 0 if count_known else done
    if uniform is None:
        uniform = torch.rand(batch, slots, device=device)
    branch_labels = _branch_labels(model, settings, labels, spatial=hidden is not None)
    branches = len(branch_labels) // batch
    slot_rotation = slot_rotation.repeat(branches, 1, 1, 1)
    contents = model.tok_embeddings(known).repeat(branches, 1, 1)
    if branches == 3 and hidden is not None:
        contents[-batch:][torch.arange(batch, device=device)[:, None], hidden] = 0

    cache, codes = Cache(model.prefix_length + 2 * slots - 1), [known]
    for step, size in enumerate(step_sizes(slots - uncounted, settings.steps, done - uncounted)):
        first = done - contents.shape[1]
        tokens, rotation = model.embed(None if step else branch_labels, slot_rotation[:, first : done + size], contents)
        # Of the last step's cache entries, only its first position token is still valid. The others were computed
        # without the codes before them, so they are overwritten.
        if step:
            tokens, rotation = tokens[:, 1:], rotation[:, 1:]
        cache.seek(model.prefix_length + 2 * first + 1 if step else 0, tokens.shape[1], device)
        logits = model.output(model.norm(model.transform(tokens, rotation, cache)[:, -size:])).float()
        guided = _guide(logits.chunk(branches), settings, (done - uncounted) / (slots - uncounted))
        codes.append(_draw(probabilities(guided, settings), uniform[:, done : done + size]))
        contents = model.tok_embeddings(codes[-1]).repeat(branches, 1, 1)
        done += size
    return torch.cat(codes, dim=1)


def _branch_labels(model: Transformer, settings: RandarSampleConfig, labels: Tensor, spatial: bool) -> Tensor:
    if model.null_class is None:
        return labels
    null = torch.full_like(labels, model.null_class)
    if spatial and set(settings.spatial_cfg_scales) != {1}:
        return torch.cat([labels, null, null])
    return labels if set(settings.cfg_scales) == {1} else torch.cat([labels, null])


def _guide(branches: Sequence[Tensor], settings: RandarSampleConfig, progress: float) -> Tensor:
    if len(branches) == 1:
        return branches[0]
    with_class, null, base = branches[0], branches[1], branches[-1]
    guided = base + _between(settings.cfg_scales, progress) * (with_class - null)
    return guided if base is null else guided + _between(settings.spatial_cfg_scales, progress) * (null - base)


def _between(scales: Sequence[float], progress: float) -> float:
    return scales[0] + (scales[-1] - scales[0]) * progress


def _draw(probs: Tensor, uniform: Tensor) -> Tensor:
    sums = probs.cumsum(-1)
    # Scaled by the total, so that rounding cannot carry a draw past the last allowed code.
    drawn = torch.searchsorted(sums, uniform[..., None] * sums[..., -1:], right=True)
    return drawn.squeeze(-1).clamp(max=probs.shape[-1] - 1)
