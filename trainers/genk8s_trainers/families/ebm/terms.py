"""From the labels that a user names to the terms of a composition."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from genk8s_trainers.errors import UserError, unknown
from genk8s_trainers.families.ebm.composition import Term
from genk8s_trainers.families.ebm.metadata import FACTOR, DataMetadata
from genk8s_trainers.families.ebm.model import Denoiser


class Member(NamedTuple):
    """One of the runs that are composed."""

    metadata: DataMetadata
    model: Denoiser


def named_terms(members: Sequence[Member], labels: Sequence[str]) -> list[tuple[str, Term]]:
    """Return the terms, grouped by run.

    A run with no label given adds all its 2D densities, or its unconditional branch.
    """
    chosen: list[list[list[float]]] = [[] for _ in members]
    for text in labels:
        number, label = _find(members, text)
        chosen[number].append(label)
    terms = []
    for number, ((metadata, model), own) in enumerate(zip(members, chosen, strict=True), 1):
        if metadata.encoder == FACTOR:
            factors = [int(label[0]) for label in own] or range(len(metadata.names))
            terms += [(metadata.names[factor], Term(model, factor)) for factor in factors]
        elif own:
            device = model.tables.device
            terms += [(metadata.caption(label), Term(model, torch.tensor([label], device=device))) for label in own]
        else:
            terms.append((f"run {number}", Term(model, None)))
    return terms


def _find(members: Sequence[Member], text: str) -> tuple[int, list[float]]:
    """Find the first run that has this label. A prefix such as `2/` chooses the run."""
    candidates = dict(enumerate(member.metadata for member in members))
    if prefixed := re.fullmatch(r"([0-9]{1,3})/(.+)", text):
        if (number := int(prefixed[1]) - 1) not in candidates:
            raise UserError(
                f"The label {text[:80]!r} is for run {prefixed[1]} of {len(members)}. Add a --with, or correct it."
            )
        candidates, text = {number: candidates[number]}, prefixed[2]
    for number, metadata in candidates.items():
        if (label := metadata.parse(text)) is not None:
            return number, label
    names = [name for metadata in candidates.values() for name in metadata.names]
    has = "; ".join(f"run {number + 1}: {metadata.choices}" for number, metadata in candidates.items())
    raise unknown("label", text, names, f"The labels of {has}.")


def mixture_turns(numbers: Sequence[int], shares: Sequence[float]) -> NDArray[np.int64]:
    """The term from which each of these samples is drawn.

    Trained energies have arbitrary offsets, so adding their densities would give arbitrary shares. Instead the terms
    take turns in Sainte-Laguë's order, in which every first few samples have the shares as nearly as they can.
    """
    weights, count = np.array(shares) / sum(shares), max(numbers) + 1
    due: list[ArrayLike] = [
        (np.arange(math.ceil(weight * count) + len(weights)) + 0.5) / weight if weight else [] for weight in weights
    ]
    owners = np.repeat(np.arange(len(due)), [np.size(times) for times in due])
    return owners[np.argsort(np.concatenate(due), kind="stable")][list(numbers)]
