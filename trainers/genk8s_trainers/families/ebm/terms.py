"""From the labels that a user names to the terms of a composition."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import torch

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
